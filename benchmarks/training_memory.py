"""Peak memory of default two-tower training at ITER 0.6B's shape, scaled up from a few layers."""

import argparse
import copy
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import common  # noqa: F401
from random_qwen import ITER_SHAPE, TINY, long_groups, save_random_qwen

from iter_plugins.training.settings import Settings
from iter_plugins.training.trainer import train

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--tiny", action="store_true", help="Only to see that it runs.")
options.add_argument("--layers", type=int, help="Print the peak for so many layers, and stop.")
arguments = options.parse_args()


def peak_bytes(layers):
    """Of two steps, so that the optimiser's state is there during the second."""
    shape = copy.deepcopy(TINY if arguments.tiny else ITER_SHAPE)
    shape.num_hidden_layers = layers
    shape.layer_types = shape.layer_types[:1] * layers
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_qwen(Path(folder), shape)
        # One full mini-batch of passages. Further ones take time, but no more memory.
        settings = Settings(batch_size=2, group_size=8, bf16=False)
        train(long_groups(2), Path(folder, "trained"), str(model), settings)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measured_apart(layers):
    command = [sys.executable, *sys.argv, "--layers", str(layers)]
    return int(subprocess.check_output(command).split()[-1]) / 1e9


if arguments.layers:
    print(peak_bytes(arguments.layers))
else:
    one, three = measured_apart(1), measured_apart(3)
    whole = one + (ITER_SHAPE.num_hidden_layers - 1) * (three - one) / 2
    print(f"{one:.1f} GB with one layer and {three:.1f} GB with three: {whole:.1f} GB with all")
