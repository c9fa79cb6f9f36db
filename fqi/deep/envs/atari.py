"""Atari games, on ale-py's C++ vector environment: 84 x 84 frames, after up to 30 no-ops."""

import re
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from fqi.checks import require_extra, unknown_name
from fqi.deep.envs.vector import Translation
from fqi.deep.settings import ATARI, Settings
from fqi.deep.step import Array, Step, with_last_observations

RAM_BYTES = 128

_FRAMES_PER_SECOND = 60
_MAX_FRAMES = 108_000  # half an hour of play
_SCREEN: dict[str, Any] = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}
# The emulator ends the process on these, which are for several players.
_UNPLAYABLE = ("combat", "joust", "maze_craze", "warlords")


def atari_settings(env: object) -> dict[str, Any]:
    """What the name of a game says: `env` as atari:GAME, and `sticky` for an id of Gymnasium's.

    Any other environment gives nothing.
    """
    name = env.strip() if isinstance(env, str) else ""
    wanted = re.sub(r"^(atari|gym):", "", name).strip()
    is_id = re.fullmatch(r"(ALE/)?\w+-v\d+", wanted)
    is_surely_atari = name.startswith(ATARI) or (is_id and re.search("^ALE/|NoFrameskip", wanted))
    may_be_atari = is_id and wanted not in _other_ids()  # as Pong-v4 is
    if is_surely_atari:
        require_extra("ale_py", "atari")
    elif not (may_be_atari and find_spec("ale_py")):
        return {}
    if not is_id:
        return {"env": ATARI + _game_named(wanted)}

    import_module("ale_py")  # which registers its ids
    ids = sorted(gymnasium.registry.keys() - _other_ids())
    if wanted in ids:
        options = gymnasium.registry[wanted].kwargs
        return {"env": ATARI + options["game"], "sticky": options["repeat_action_probability"]}
    if name.startswith(ATARI):
        raise unknown_name("Atari id", wanted, ids)
    return {}


def _game_named(wanted: str) -> str:
    """ale-py's spelling of a game, whatever the case, spaces and dashes."""
    from ale_py import roms

    games = {game.replace("_", ""): game for game in roms.get_all_rom_ids()}
    game = games.get(re.sub(r"[\s_-]", "", wanted.lower()))
    if game is None:
        raise unknown_name("game", wanted, games.values())
    if game in _UNPLAYABLE:
        raise ValueError(f"{game} is for several players, and ale-py cannot run it")
    return str(game)


def _other_ids() -> set[str]:
    """Gymnasium's ids that are not ale-py's."""
    return {k for k, spec in gymnasium.registry.items() if "ale_py" not in str(spec.entry_point)}


class AtariEnvironments:
    """Games side by side, each started again when it ends.

    Lost lives are counted here: ale-py's own signal leaves the last observation invalid.
    So is the time limit, as at its own, ale-py stops before it has captured the last frame.

    With `ram`, `self.ram.read()` gives the RAM behind the first environment's `observation`.
    """

    def __init__(
        self,
        settings: Settings,
        count: int,
        seed: int,
        *,
        threads: int = 1,
        render: bool = False,
        ram: bool = False,
    ) -> None:
        from ale_py.vector_env import AtariVectorEnv

        self._horizon = settings.horizon or _MAX_FRAMES // settings.frame_skip
        self._steps = np.zeros(count, int)  # of each game so far
        frames = self._horizon * settings.frame_skip
        options: dict[str, Any] = {
            "num_threads": min(threads, count),
            "max_num_frames_per_episode": frames + 1,
            "repeat_action_probability": settings.sticky,
            "autoreset_mode": "SameStep",
            "grayscale": not settings.color,
            "stack_num": settings.frame_stack,
            "frameskip": settings.frame_skip,
            "reward_clipping": False,
        }
        game = settings.env.removeprefix(ATARI)
        self._games = AtariVectorEnv(game, count, **options)
        self.translation = Translation(
            self._games.single_observation_space, self._games.single_action_space
        )
        self.allowed = None
        self.observation, info = self._games.reset(seed=seed)
        self.steps_per_second = _FRAMES_PER_SECOND / settings.frame_skip
        self._lives = info["lives"]
        self._life_loss = settings.life_loss
        # The vector environment shows only what the agent sees. A twin plays along at full size.
        self._twin = AtariVectorEnv(game, 1, **options | _SCREEN) if render else None
        if self._twin:
            self._screens: Array = self._twin.reset(seed=seed)[0]
        self.ram = RamTwin(settings, seed, frames, info) if ram else None

    def step(self, action: Array) -> Step:
        before = self.observation
        self.observation, score, game_over, _, info = self._games.step(action)
        next_observation = with_last_observations(self.observation, game_over, info)
        self._steps += 1
        truncated = (self._steps == self._horizon) & ~game_over
        if truncated.any():
            self.observation, info = self._games.reset(options={"reset_mask": truncated})
        reset = game_over | truncated
        self._steps[reset] = 0
        lost_life = (info["lives"] < self._lives) & ~reset
        self._lives = info["lives"]
        if self._twin:
            self._screens = self._twin.step(action[:1])[0]
            if truncated[0]:
                self._screens = self._twin.reset()[0]
        step = Step(
            observation=before,
            action=action,
            reward=score.clip(-1, 1).astype(np.float64),
            next_observation=next_observation,
            terminated=game_over | (lost_life & self._life_loss),
            truncated=truncated,
            score=score.astype(np.float64),
            reset=reset,
        )
        if self.ram:
            self.ram.follow(step, info)
        return step

    def render(self) -> NDArray[np.uint8]:
        return np.asarray(self._screens[0, 0])

    def close(self) -> None:
        del self._games, self._twin  # their threads end with them


class RamTwin:
    """The console's RAM in the first game of a vector environment, which does not show it.

    A second emulator with the same seed presses the same keys on the same frames. The agent still
    sees the vector environment's frames, so a game is the same with this twin as without it.
    Each `info` is the vector environment's.
    """

    def __init__(
        self, settings: Settings, seed: int, max_frames: int, info: Mapping[str, Array]
    ) -> None:
        from ale_py import ALEInterface, LoggerMode, roms

        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._settings = settings
        self._max_frames = max_frames
        self._console = ALEInterface()
        self._console.setFloat("repeat_action_probability", settings.sticky)
        self._console.setInt("random_seed", seed)
        self._console.loadROM(str(roms.get_rom_path(settings.env.removeprefix(ATARI))))
        self._keys = self._console.getMinimalActionSet()
        self._start_game(info)

    def read(self) -> NDArray[np.uint8]:
        return self._console.getRAM()

    def follow(self, step: Step, info: Mapping[str, Array]) -> None:
        """Take the same step, and refuse to go on if it did not end in the same way."""
        console = self._console
        score = 0
        for _ in range(min(self._settings.frame_skip, self._frames_left)):
            score += console.act(self._keys[step.action[0]])
            self._frames_left -= 1
            if console.game_over():
                break
        over = console.game_over() or not self._frames_left
        if over:
            self._start_game(info)
        here = score, over, console.lives(), console.getEpisodeFrameNumber()
        there = step.score[0], step.reset[0], info["lives"][0], _frame(info)
        if here != there:
            raise ValueError(
                f"the RAM of {self._settings.env} cannot be read: a second emulator does not "
                "stay in step with this version of ale-py's vector environment"
            )

    def _start_game(self, info: Mapping[str, Array]) -> None:
        """FIRE, and then as many no-ops as the vector environment drew."""
        from ale_py import Action

        self._console.reset_game()
        if Action.FIRE in self._keys:
            self._console.act(Action.FIRE)
        for _ in range(_frame(info) - self._console.getEpisodeFrameNumber()):
            self._console.act(Action.NOOP)
        self._frames_left = self._max_frames


def _frame(info: Mapping[str, Array]) -> int:
    return int(info["episode_frame_number"][0])
