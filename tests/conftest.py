import os

# With a GPU in sight, `fully_shard` would choose it. The GPU's own tests are `make test-gpu`.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
