"""A web page in headless Chromium, through Playwright. All envs of a server share one browser.

python -m http.server 8000 --bind 127.0.0.1 --directory examples/waiting &
rollcast train examples/waiting/web_page.py:WebPage --steps 3k --set rollout.horizon=16 --set rollout.lag=1

The page shows a counter and a target, and the policy clicks its buttons. It needs `pip install playwright`,
and Chromium: either on the PATH, or from `playwright install chromium`.
"""

import asyncio
import shutil

import gymnasium as gym
import numpy as np
from playwright.async_api import async_playwright

BUTTONS = "#down", "#up", "#submit"


class SharedBrowser:
    """It starts with the first page, and ends with the last."""

    def __init__(self):
        self.lock = asyncio.Lock()
        self.browser = None

    async def open_page(self):
        async with self.lock:
            if self.browser is None or not self.browser.is_connected():
                self.playwright = await async_playwright().start()
                self.browser = await self.playwright.chromium.launch(executable_path=shutil.which("chromium"))
            return await self.browser.new_page()

    async def close_page(self, page):
        async with self.lock:
            await page.context.close()
            if self.browser is not None and not self.browser.contexts:
                await self.browser.close()
                await self.playwright.stop()
                self.browser = None


BROWSER = SharedBrowser()


class WebPage(gym.Env):
    observation_space = gym.spaces.Box(-20, 20, (1,))
    action_space = gym.spaces.Discrete(len(BUTTONS))

    def __init__(self, url="http://127.0.0.1:8000/counter.html"):
        self.url, self.page = url, None

    async def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.page = self.page or await BROWSER.open_page()
        await self.page.goto(f"{self.url}?target={self.np_random.integers(-2, 3)}")
        self.clicks = 0
        return await self.observe(), {}

    async def step(self, action):
        await self.page.click(BUTTONS[action])
        self.clicks += 1
        verdict = await self.page.text_content("#verdict")
        won = verdict == "right"
        return await self.observe(), float(won), bool(verdict), self.clicks == 8, {"is_success": won}

    async def observe(self):
        target, count = await self.page.locator("output").all_text_contents()
        return np.array([int(target) - int(count)], np.float32)

    async def close(self):
        if self.page is not None:
            await BROWSER.close_page(self.page)
