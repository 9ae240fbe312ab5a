"""What both engines decide from the hardware, and say when it fails them."""

from pathlib import Path

# Google's PCI vendor id, and the device ids of TPU v2 to 7x.
_GOOGLE = "0x1ae0"
_TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}

OUT_OF_MEMORY = (
    "The device ran out of memory. Raise train.accumulate, which keeps the batch and runs it in "
    "parts, or lower train.batch_size or data.image_size."
)
LOST_HOST = "Lost contact with another host. Start all of them again to resume."


def has_tpu(pci: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Looks at the machine, so that a missing TPU runtime is an error and not a run on the CPU."""
    return any(
        vendor.read_text().strip() == _GOOGLE
        and vendor.with_name("device").read_text().strip() in _TPUS
        for vendor in pci.glob("*/vendor")
    )


def choose_precision(asked: str, platform: str, compute_capability: float | None) -> str:
    if asked != "auto":
        return asked
    if platform == "TPU":
        return "bfloat16"
    if platform == "GPU" and compute_capability and compute_capability >= 7:
        return "bfloat16" if compute_capability >= 8 else "float16"
    return "float32"
