"""An exported policy behind FastAPI or Ray Serve, as teams write it. Run Ray only inside a network namespace.

python -m benchmarks.peers.onnx_servers fastapi|ray FILE.onnx PORT
"""

import sys
import threading

import numpy as np
import onnxruntime


def session_of(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def with_fastapi(file, port):
    import uvicorn
    from fastapi import FastAPI
    from pydantic import BaseModel

    class Request(BaseModel):
        observation: list[float]

    app, session = FastAPI(), session_of(file)

    @app.post("/act")
    async def act(request: Request):  # which is quicker than a plain function on the pool's threads
        return {
            "action": session.run(["action"], {"observation": np.float32([request.observation])})[0][
                0
            ].tolist()
        }

    uvicorn.run(app, port=port, loop="uvloop", http="httptools", access_log=False, log_level="warning")


def with_ray(file, port):
    import ray
    from ray import serve

    @serve.deployment(max_ongoing_requests=128, logging_config={"enable_access_log": False})
    class Policy:
        def __init__(self):
            self.session = session_of(file)

        async def __call__(self, request):
            seen = np.float32([(await request.json())["observation"]])
            return {"action": self.session.run(["action"], {"observation": seen})[0][0].tolist()}

    ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    serve.start(http_options={"port": port}, logging_config={"enable_access_log": False})
    serve.run(Policy.bind())
    threading.Event().wait()


if __name__ == "__main__":
    {"fastapi": with_fastapi, "ray": with_ray}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
