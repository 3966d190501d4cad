"""Run a check on two gloo ranks over loopback. Each rank prints "agrees" if it passes."""

import gc
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist


def on_two_ranks(check):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", __name__, f"{check.__module__}:{check.__name__}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    root = Path(__file__).parents[1]
    return subprocess.check_output(command, cwd=root, env=os.environ | loopback, timeout=300)


if __name__ == "__main__":
    check = pkgutil.resolve_name(sys.argv[1])
    dist.init_process_group("gloo")
    check()
    # The models hold the group. While it lives, a gloo thread can outlast Python and abort.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
