"""Run an exported policy with ONNX Runtime alone.    python play_onnx.py policy.onnx"""

import json
import sys

import gymnasium as gym
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
env = gym.make(json.loads(session.get_modelmeta().custom_metadata_map["rollcast"])["env"])
(observation, _), score, over = env.reset(seed=0), 0.0, False
while not over:
    actions, valid = session.run(["action", "valid"], {"observation": observation[None].astype("float32")})
    assert valid[0], "the observation is not finite"
    observation, reward, terminated, truncated, _ = env.step(actions[0])
    score, over = score + reward, terminated or truncated
print(score)
