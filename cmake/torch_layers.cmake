# The layers that need LibTorch, and the programs built on them.
