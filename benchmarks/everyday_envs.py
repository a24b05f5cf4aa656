"""Small envs as practitioners write them, in raw units. Each has a simple expert, which sees what the agent sees."""

import math
from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


def box(low, high):
    return Box(np.array(low, np.float32, ndmin=1), np.array(high, np.float32, ndmin=1))


def clip(value, low, high):
    return min(max(value, low), high)


class Everyday(gym.Env):
    """A subclass has `start`, `observe`, `advance`, which gives the reward and whether it is over, and `expert`."""

    time_limit = math.inf

    def __init__(self):
        self.start(np.random.default_rng(0))
        self.t = 0
        self.observation_space = Box(-np.inf, np.inf, (len(self.observe()),))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.start(self.np_random)
        return np.array(self.observe(), np.float32), {}

    def step(self, action):
        reward, over = self.advance(np.asarray(action).tolist(), self.np_random)
        self.t += 1
        return np.array(self.observe(), np.float32), float(reward), bool(over), self.t >= self.time_limit, {}


class Craft(Everyday):
    """Bring a craft of 500 kg to a dock, with no friction. The state runs away."""

    action_space = box([-400, -400], [400, 400])  # N
    time_limit = 150

    def start(self, random):
        self.x, self.y = random.uniform(-100, 100, 2).tolist()
        self.vx, self.vy = random.uniform(-2, 2, 2).tolist()

    def observe(self):
        return self.x, self.y, self.vx, self.vy

    def advance(self, force, random):
        self.vx += force[0] / 500
        self.vy += force[1] / 500
        self.x += self.vx
        self.y += self.vy
        return -math.hypot(self.x, self.y) - 0.005 * (abs(force[0]) + abs(force[1])), False

    def expert(self):
        return [-25 * self.x - 180 * self.vx, -25 * self.y - 180 * self.vy]


class Unstable(Everyday):
    """An open-loop unstable plant with a squared cost. Left alone, it ends ten thousand times too far out."""

    action_space = box(-10, 10)
    time_limit = 100

    def start(self, random):
        self.x, self.v = random.uniform(-1, 1, 2).tolist()

    def observe(self):
        return self.x, self.v

    def advance(self, action, random):
        self.x, self.v = self.x + 0.1 * self.v, self.v + 0.1 * (self.x + action[0]) + random.normal(0, 0.02)
        return -(self.x**2 + 0.1 * self.v**2 + 0.01 * action[0] ** 2), False

    def expert(self):
        return [-8.5 * self.x - 4.9 * self.v]


class Reactor(Everyday):
    """Hold an exothermic reactor at 350 K. It blows up, and nothing ends the episode when it does."""

    action_space = box(0, 80_000)  # W of cooling
    time_limit = 200

    def start(self, random):
        self.kelvin, self.feed = random.uniform(346, 354), random.uniform(0.8, 1.2)

    def observe(self):
        return self.kelvin, self.feed

    def advance(self, action, random):
        heat = 30_000 * self.feed + 2_500 * (self.kelvin - 350)
        self.kelvin += (heat - action[0]) / 50_000 + random.normal(0, 0.1)
        return -((self.kelvin - 350) ** 2), False

    def expert(self):
        return [30_000 * self.feed + 25_000 * (self.kelvin - 350)]


class Thermostat(Everyday):
    """Heat a room to a set point, in kelvins and watts, and pay for the power."""

    action_space = box(0, 6000)
    time_limit = 144

    def start(self, random):
        self.inside, self.outside = random.uniform(285, 295), random.uniform(268, 285)
        self.wanted = random.uniform(291, 296)

    def observe(self):
        return self.inside, self.outside, self.wanted

    def advance(self, action, random):
        self.inside += (action[0] - 150 * (self.inside - self.outside)) * 600 / 2e6
        self.outside += random.normal(0, 0.2)
        return -abs(self.inside - self.wanted) - 5e-5 * action[0], False

    def expert(self):
        return [150 * (self.wanted - self.outside) + 2000 * (self.wanted - self.inside)]


class Warehouse(Everyday):
    """Order stock that takes six days to come. Demand that finds none is lost."""

    action_space = box(0, 500)
    time_limit = 120

    def start(self, random):
        self.stock, self.coming = random.uniform(200, 800), deque([100.0] * 6)

    def observe(self):
        return self.stock, *self.coming

    def advance(self, action, random):
        self.stock += self.coming.popleft()
        self.coming.append(action[0])
        sold = min(self.stock, random.gamma(9, 100 / 9))
        self.stock -= sold
        return 25 * sold - 15 * action[0] - 0.5 * self.stock, False

    def expert(self):
        return [760 - self.stock - sum(self.coming)]


class Battery(Everyday):
    """Buy power when it is cheap, and sell it when it is dear. Every gain starts as a cost."""

    action_space = Discrete(3)
    time_limit = 168

    def start(self, random):
        self.charge, self.hour, self.price = 0.0, int(random.integers(24)), 80.0

    def observe(self):
        return self.charge, self.hour, self.price

    def advance(self, action, random):
        moved = clip(self.charge + 250 * (action - 1), 0, 2000) - self.charge  # kWh
        self.charge += moved
        paid = self.price * moved / 1000 * (1 if moved > 0 else 0.85)
        self.hour = (self.hour + 1) % 24
        self.price = 80 + 40 * math.sin(2 * math.pi * (self.hour - 12) / 24) + random.normal(0, 8)
        return -paid, False

    def expert(self):
        return 2 if self.price < 60 else 0 if self.price > 100 else 1


class Maintenance(Everyday):
    """Run a machine, or service it. A breakdown is rare, and costs what 300 days earn."""

    action_space = Discrete(2)
    time_limit = 365

    def start(self, random):
        self.hours, self.vibration = 0.0, 2.0

    def observe(self):
        return self.hours, self.vibration

    def advance(self, service, random):
        broke = not service and random.random() < 0.002 * (self.vibration / 6) ** 6
        if service or broke:
            self.start(random)
            return -300_000 if broke else -4_000, False
        self.hours += 24
        self.vibration += random.exponential(0.1)
        return 1_000, False

    def expert(self):
        return int(self.vibration > 5)


class Credit(Everyday):
    """Grant a loan or refuse it, in one step. A default is rare, and costs what 100 good loans earn."""

    action_space = Discrete(2)

    def start(self, random):
        self.rating, self.income = random.uniform(450, 850), random.lognormal(10.8, 0.5)

    def observe(self):
        return self.rating, self.income

    def _risk(self):
        return 0.01 * math.exp((600 - self.rating) / 70) * math.sqrt(50_000 / self.income)

    def advance(self, grant, random):
        return grant * (-20_000 if random.random() < self._risk() else 200), True

    def expert(self):
        return int(self.rating > 610)


class Pricing(Everyday):
    """Set a price and an advertising budget, in one step."""

    action_space = box([5, 0], [100, 20_000])

    def start(self, random):
        self.rival, self.visitors = random.uniform(20, 40), random.uniform(2_000, 6_000)

    def observe(self):
        return self.rival, self.visitors

    def advance(self, action, random):
        price, budget = action
        buyers = self.visitors * (1 + math.sqrt(budget) / 200) / (1 + math.exp((price - self.rival) / 4))
        return (price - 10) * buyers * random.normal(1, 0.1) - budget, True

    def expert(self):
        return [0.8 * self.rival + 2, 1.5 * self.visitors]


class Dispatch(Everyday):
    """Send each job to one of the machines that can do it. The cost is the seconds until it is done."""

    action_space = Discrete(6)
    time_limit = 100
    speeds = (0.5, 0.8, 1.0, 1.0, 1.5, 2.5)

    def start(self, random):
        self.backlog = [0.0] * 6
        self._next_job(random)

    def _next_job(self, random):
        self.job = random.uniform(60, 900)
        self.able = random.random(6) < 0.5
        self.able[random.integers(6)] = True

    def action_masks(self):
        return self.able

    def observe(self):
        return self.job, *self.backlog

    def _done_in(self, machine):
        return self.backlog[machine] + self.job / self.speeds[machine]

    def advance(self, machine, random):
        if not self.able[machine]:  # only a trainer that knows no masks gets here
            machine = int(self.able.argmax())
        self.backlog[machine] = wait = self._done_in(machine)
        self.backlog = [max(0.0, seconds - 90) for seconds in self.backlog]
        self._next_job(random)
        return -wait, False

    def expert(self):
        return min(np.flatnonzero(self.able), key=self._done_in)


class Maze(Everyday):
    """Go round two walls to the far corner. Only arriving pays."""

    action_space = Discrete(4)
    time_limit = 100
    rows = ("vvv#>>v", "vvv#^#v", ">>>>^#v", "^^^#^#v", "^^^#^#v", "^^^#^#G")  # with the expert's moves
    moves = ((-1, 0), (1, 0), (0, -1), (0, 1))

    def start(self, random):
        self.row, self.column = int(random.integers(6)), int(random.integers(2))

    def observe(self):
        return self.row, self.column

    def advance(self, move, random):
        row, column = (
            clip(self.row + self.moves[move][0], 0, 5),
            clip(self.column + self.moves[move][1], 0, 6),
        )
        if self.rows[row][column] != "#":
            self.row, self.column = row, column
        arrived = self.rows[self.row][self.column] == "G"
        return arrived, arrived

    def expert(self):
        return "^v<>".index(self.rows[self.row][self.column])


class Greenhouse(Everyday):
    """A heater in watts, a vent's share and carbon dioxide in kg/s, for plants that like 296 K and 900 ppm."""

    action_space = box([0, 0, 0], [60_000, 1, 0.002])
    time_limit = 96

    def start(self, random):
        self.kelvin, self.ppm = random.uniform(288, 300), 420.0
        self.outside, self.sun = random.uniform(278, 292), random.uniform(0, 30_000)

    def observe(self):
        return self.kelvin, self.ppm, self.outside, self.sun

    def advance(self, action, random):
        heat, vent, gas = action
        self.kelvin += (heat + self.sun - (1_500 + 6_000 * vent) * (self.kelvin - self.outside)) / 30_000
        self.ppm += 1e5 * gas - (0.05 + 0.3 * vent) * (self.ppm - 420)
        growth = math.exp(-(((self.kelvin - 296) / 4) ** 2)) * min(self.ppm, 900) / 900
        return 0.01 * growth - 5e-8 * heat - 1.5 * gas, False

    def expert(self):
        wanted = 1_500 * (296 - self.outside) - self.sun + 15_000 * (296 - self.kelvin)
        vent = clip(-wanted / 6_000 / (296 - self.outside), 0, 1)
        return [wanted, vent, ((0.05 + 0.3 * vent) * 480 + 0.5 * (900 - self.ppm)) / 1e5]


class Irrigation(Everyday):
    """Water a field for 90 days. The harvest, less the water's bill, is the only reward."""

    action_space = box(0, 30)  # mm

    def start(self, random):
        self.moisture, self.crop, self.used = random.uniform(40, 100), 0.0, 0.0

    def observe(self):
        return self.t, self.moisture, self.crop, self.used

    def advance(self, action, random):
        rain = random.exponential(15) if random.random() < 0.1 else 0
        self.moisture = min(150, 0.93 * self.moisture + rain + action[0])
        self.crop += 100 * min(1, self.moisture / 70) * min(1, (190 - self.moisture) / 80)  # kg
        self.used += action[0]
        harvest = self.t == 89
        return harvest * (0.3 * self.crop - 2 * self.used), harvest

    def expert(self):
        return [70 - 0.93 * self.moisture]


class Reservoir(Everyday):
    """Release water through turbines, in cubic metres a week, when power is dear and the head is high."""

    action_space = box(0, 3e8)
    time_limit = 156

    def start(self, random):
        self.volume, self.inflow, self.price = random.uniform(1e9, 3e9), 1e8, 60.0

    def observe(self):
        return self.volume, self.inflow, self.price

    def advance(self, action, random):
        released = min(action[0], self.volume)
        income = released * (0.1 + 0.2 * self.volume / 4e9) * self.price / 1000
        self.volume += self.inflow - released
        spilled = max(0.0, self.volume - 4e9)
        self.volume -= spilled
        self.inflow = 0.7 * self.inflow + 0.3 * random.exponential(1e8)
        self.price = 0.5 * self.price + 0.5 * random.uniform(10, 110)
        return income - 0.02 * spilled, False

    def expert(self):
        return [3e8 * (self.price > 68 + (3.2e9 - self.volume) / 5e7)]


class Pipe(Everyday):
    """Mix water that reaches the sensor twelve steps later. The valve's recent settings are observed."""

    action_space = box(0, 100)  # per cent
    time_limit = 120

    def start(self, random):
        self.wanted, self.celsius = random.uniform(25, 60), 15.0
        self.valve = deque([0.0] * 12)

    def observe(self):
        return self.wanted, self.celsius, *self.valve

    def advance(self, action, random):
        self.valve.append(action[0])
        self.celsius += 0.3 * (15 + 0.6 * self.valve.popleft() - self.celsius) + random.normal(0, 0.2)
        return -abs(self.celsius - self.wanted), False

    def expert(self):
        return [(self.wanted - 15) / 0.6]


class Kiln(Everyday):
    """Bring a load to its firing heat through thick walls. For a long time it barely warms."""

    action_space = box(0, 40)  # kW
    time_limit = 400

    def start(self, random):
        self.element, self.wall, self.load, self.wanted = 20.0, 20.0, 20.0, random.uniform(500, 900)

    def observe(self):
        return self.element, self.wall, self.load, self.wanted

    def advance(self, action, random):
        self.element += 0.05 * (20 + 40 * action[0] - self.element)
        self.wall += 0.04 * (self.element - self.wall)
        self.load += 0.03 * (self.wall - self.load) + random.normal(0, 0.1)
        return math.exp(-abs(self.load - self.wanted) / 50), False

    def expert(self):
        errors = [self.wanted - heat for heat in (self.element, self.wall, self.load)]
        return [(self.wanted - 20 + errors[0] + 2 * errors[1] + 2 * errors[2]) / 40]


class Follower(Everyday):
    """Follow a car closely, which now and then brakes hard. A crash costs ten episodes' worth."""

    action_space = box(-8, 3)  # m/s²
    time_limit = 150

    def start(self, random):
        self.gap, self.speed, self.ahead, self.braking = random.uniform(30, 60), 25.0, 25.0, 0

    def observe(self):
        return self.gap, self.speed, self.ahead

    def advance(self, action, random):
        self.braking = 10 if random.random() < 0.01 else max(0, self.braking - 1)
        self.ahead = clip(self.ahead + 0.2 * (-7 if self.braking else 1.5), 0, 25)
        self.speed = clip(self.speed + 0.2 * action[0], 0, 40)
        self.gap += 0.2 * (self.ahead - self.speed)
        crashed = self.gap <= 0
        return -1_500 if crashed else math.exp(-self.gap / 50), crashed

    def expert(self):
        return [0.4 * (self.gap - 15) + 1.5 * (self.ahead - self.speed)]


class Vacuum(Everyday):
    """Hold a chamber at a few millionths of a bar, with a leak valve. All its numbers are tiny."""

    action_space = box(0, 1e-6)
    time_limit = 100

    def start(self, random):
        self.bar, self.wanted = random.uniform(1e-6, 8e-6, 2).tolist()

    def observe(self):
        return self.bar, self.wanted

    def advance(self, action, random):
        self.bar += action[0] - 0.1 * self.bar + random.normal(0, 5e-8)
        return -((self.bar - self.wanted) ** 2), False

    def expert(self):
        return [0.1 * self.wanted + 0.7 * (self.wanted - self.bar)]


class Well(Everyday):
    """Drill for water. Each metre costs, an idle hole silts up, and nothing comes until 12 to 20 m down."""

    action_space = Discrete(2)
    time_limit = 120

    def start(self, random):
        self.depth, self.water = 0, int(random.integers(12, 21))

    def observe(self):
        return (self.depth,)

    def advance(self, drill, random):
        self.depth = self.depth + 1 if drill else max(0, self.depth - 2)
        if self.depth < self.water:
            return -300 * drill, False
        self.start(random)
        return 15_000, False

    def expert(self):
        return 1


class Orchard(Everyday):
    """Plant, water and harvest. A crop needs 20 days, and dies after three dry ones in a row."""

    action_space = Discrete(4)  # rest, plant, water, harvest
    time_limit = 150

    def start(self, random):
        self.age, self.dry = 0, 0

    def observe(self):
        return self.age, self.dry

    def advance(self, action, random):
        reward = (0, -10, -4, -2)[action]
        if action == 3:
            reward += random.normal(200, 30) * (self.age >= 20)
            self.start(random)
        elif self.age:
            self.age, self.dry = min(self.age + 1, 30), 0 if action == 2 else self.dry + 1
            if self.dry == 3:
                self.start(random)
        elif action == 1:
            self.age = 1
        return reward, False

    def expert(self):
        return 1 if not self.age else 3 if self.age >= 20 else 2 if self.dry == 2 else 0


class Smelter(Everyday):
    """A furnace that makes nothing below 1,100 °C, which half of its power never reaches."""

    action_space = box(0, 800)  # kW
    time_limit = 150

    def start(self, random):
        self.celsius = random.uniform(20, 200)

    def observe(self):
        return (self.celsius,)

    def advance(self, power, random):
        self.celsius += 0.1 * power[0] - 0.06 * (self.celsius - 20)
        return 200 * (self.celsius > 1100) - 0.12 * power[0], False

    def expert(self):
        return [680 + 10 * (1150 - self.celsius)]


class Campaign(Everyday):
    """Advertise for contracts. They are rare and large, and come only to a name that is well known."""

    action_space = box(0, 5000)
    time_limit = 200

    def start(self, random):
        self.known = 0.0

    def observe(self):
        return (self.known,)

    def advance(self, spent, random):
        self.known += 0.08 * spent[0] / 5000 * (1 - self.known) - 0.02 * self.known
        won = random.random() < 0.08 / (1 + math.exp(40 * (0.68 - self.known)))
        return 120_000 * won - spent[0], False

    def expert(self):
        return [3800 + 50_000 * (0.75 - self.known)]


class Dose(Everyday):
    """The best action is one constant, far from the middle of its bounds."""

    action_space = box(0, 200)  # mg
    time_limit = 100

    def start(self, random):
        self.level = random.uniform(0, 30)

    def observe(self):
        return (self.level,)

    def advance(self, dose, random):
        self.level += 0.2 * (dose[0] - self.level)
        return 10 - abs(dose[0] - 15) + random.normal(0, 1), False

    def expert(self):
        return [15]


ENVS = {kind.__name__: kind for kind in Everyday.__subclasses__()}
