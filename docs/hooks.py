"""MkDocs hooks that put the files at the top of the repository into the site.

The manual's links are written for the repository, where those files lie one folder above the
pages. On the site they lie side by side.
"""

from pathlib import Path

from markdown import Extension, Markdown
from markdown.inlinepatterns import SimpleTextInlineProcessor
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
SITE_NAMES = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CITATION.cff": "CITATION.cff",
}


class OptimalStars(Extension):
    """Keep the star of Q* and V* in a docstring, which Markdown would read as emphasis."""

    def extendMarkdown(self, md: Markdown) -> None:
        # The priority lies below those of code spans and escapes, and above that of emphasis.
        md.inlinePatterns.register(SimpleTextInlineProcessor(r"((?<=[QV])\*)"), "star", 175)


def on_config(config: MkDocsConfig) -> None:
    config.markdown_extensions.append(OptimalStars())


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README as the home page, and the files beside it."""
    for name, site_name in SITE_NAMES.items():
        text = (ROOT / name).read_text(encoding="utf-8")
        files.append(File.generated(config, site_name, content=text.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point the pages' links to those files at their places on the site."""
    for name, site_name in SITE_NAMES.items():
        markdown = markdown.replace(f"../{name}", site_name)
    return markdown
