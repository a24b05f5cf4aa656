"""Python imports this as it starts, if this folder is on its path."""

import os

from tests.support.standin import standing_in

for_good = standing_in(int(os.environ["STAND_IN_GPUS"]))
for_good.__enter__()
