import re

import pytest
import ranks


@pytest.fixture(autouse=True, scope="session")
def _rank_processes():
    yield
    ranks.close_pools()


@pytest.fixture(autouse=True)
def _idle_rank_processes():
    yield
    ranks.pause_pools()


#: The modules whose tests run on the checking device too.
ON_DEVICE = re.compile(
    r"test_(accumulation|background_saves|checkpoints|compression|custom_collectives|device|models"
    r"|muon|optimizers|parity_with_torch|several_meshes|snapshots|state_dicts|training_errors"
    r"|unsharded_weights|writes)\.py"
)
#: Tests that need what it lacks, or that PyTorch itself fails there.
ONLY_ON_CPUS = (
    "numpy",
    "an_array_of",
    "a_loaders_workers",  # They fork.
    "device-ddp",  # Its collectives give no futures.
    "replicate_around",
    "recurrent_and_attention",  # CUDA's fused cells have no kernel on the CPU.
    "stock_muon",
    "device-ignored",  # FSDP2's run has DTensors beside plain tensors in a foreach optimizer.
    "an_all_reduce_hook",  # FSDP2 frees its reduced gradients while the hook's stream uses them.
    "under_autocast",
    "step_by_hand",
    "a_backends_own_collectives",
    "pytorchs_fsdp1_is_refused",
)


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        if (
            getattr(item, "callspec", None) is None
            or item.callspec.params.get("transport") != ranks.DEVICE
        ):
            return True
        return ON_DEVICE.fullmatch(item.path.name) and not any(n in item.name for n in ONLY_ON_CPUS)

    items[:] = filter(is_wanted, items)
