"""An environment of random observations, in any shape."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Screen(gymnasium.Env):
    """Each byte is 0 or 255, and each float is standard normal. An episode has three steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(2, 36, 40, 3), dtype=np.uint8):
        self.observation_space = spaces.Box(0 if dtype == np.uint8 else -255, 255, shape, dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        self.time += 1
        return self._draw(), float(action), self.time == 3, False, {}

    def _draw(self):
        space = self.observation_space
        noise = self.np_random.standard_normal(space.shape)
        return (255 * (noise > 0) if space.dtype == np.uint8 else noise).astype(space.dtype)
