// Balance CartPole's pole from Node, with a policy that `rollcast serve` hosts. It needs Node 18.
//
//   rollcast serve runs/first
//   node examples/call_server.mjs http://127.0.0.1:8000 [--rewards]

const [server = "http://127.0.0.1:8000", sendsRewards] = process.argv.slice(2);
const headers = process.env.TOKEN ? { Authorization: `Bearer ${process.env.TOKEN}` } : {};

async function post(path, body) {
  const response = await fetch(server + path, { method: "POST", headers, body: JSON.stringify(body) });
  const answer = await response.json();
  if (!response.ok) throw new Error(`${response.status}: ${answer.error}`);
  return answer;
}

function physics([x, speed, angle, spin], action) {
  const push = ((action ? 10 : -10) + 0.05 * spin ** 2 * Math.sin(angle)) / 1.1;
  const turn = (9.8 * Math.sin(angle) - Math.cos(angle) * push) / (2 / 3 - Math.cos(angle) ** 2 / 22);
  const drive = push - (turn * Math.cos(angle)) / 22;
  return [x + 0.02 * speed, speed + 0.02 * drive, angle + 0.02 * spin, spin + 0.02 * turn];
}

const session = `cart-${process.pid}`;
let observation = [0, 0, 0.03, 0];
let steps = 0;
for (let over = false; !over; ) {
  const { action, id } = await post("/act", { observation, session, reset: steps === 0 });
  observation = physics(observation, action);
  const terminated = Math.abs(observation[0]) > 2.4 || Math.abs(observation[2]) > 0.21;
  const truncated = ++steps === 500;
  if (sendsRewards) await post("/reward", { id, reward: 1, terminated, truncated, observation });
  over = terminated || truncated;
}
console.log(`the pole stood for ${steps} steps`);
