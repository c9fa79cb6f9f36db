"""Reading run folders, and summing them up in tables and figures."""

from fqi.analysis.loading import load_results

__all__ = ["load_results"]
