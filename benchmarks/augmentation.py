"""RandCounterfactuald with a person's fields cached, beside MONAI's Rand3DElasticd on the same volumes.

python benchmarks/augmentation.py [--device cuda]
"""

import argparse
from collections.abc import Callable

import torch
from monai.data import MetaTensor, list_data_collate
from monai.transforms import Rand3DElasticd, Spacing
from timing import median_ms, row, start_table

import napari_countersynth as cs
from countersynth_training.equity import RandCounterfactualBatchd, RandCounterfactuald
from napari_countersynth.devices import choose_device

BATCH = 4


def per_call_ms(transform: Callable[[dict], object], item: dict, calls: int) -> float:
    return median_ms(transform, [item] * (1 + calls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, scan = choose_device(parser.parse_args().device), cs.load_sample()
    fine = MetaTensor(torch.tensor(scan.data)[None], affine=scan.affine)
    start_table(device)
    for image in (Spacing(2.0)(fine), fine):
        size, image = " × ".join(map(str, image.shape[1:])), image.to(device)
        item = {"image": image, "label": (image // 40).float(), "age": 28, "sex": "M"}
        keys, changes = ["image", "label"], {"prob": 1, "age": (18, 90), "sex": ("F", "M")}
        ours = RandCounterfactuald(keys, **changes).set_random_state(0)
        uncached = per_call_ms(RandCounterfactuald(keys, **changes, cache_gb=0), item, 1)
        # MONAI's time grows with sigma. These are the settings of the training benchmark.
        elastic = Rand3DElasticd(keys, (5, 7), (50, 100), prob=1, mode=("bilinear", "nearest"), device=device)
        theirs, cached = per_call_ms(elastic.set_random_state(0), item, 3), per_call_ms(ours, item, 15)
        batched = RandCounterfactualBatchd(keys, **changes).set_random_state(0)
        each = per_call_ms(batched, list_data_collate([item] * BATCH), 3) / BATCH
        row(f"Rand3DElasticd, image and label map, {size}", f"{theirs:.0f} ms")
        row("RandCounterfactuald, fields cached", f"{cached:.0f} ms", f"{theirs / cached:.1f}× as fast")
        row(f"RandCounterfactualBatchd, for each of {BATCH}", f"{each:.0f} ms", f"{theirs / each:.1f}× as fast")
        row("RandCounterfactuald, a person's first call", f"{uncached:.0f} ms")


if __name__ == "__main__":
    main()
