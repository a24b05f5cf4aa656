"""Runs a function of tensors, written in plain torch, without Python or autograd in between.

On a CPU, a small network spends more time in calls than in arithmetic. So the function is run once while
its operations are recorded, gradients included, and ONNX Runtime replays them from then on.
"""
