"""The baseline for images: ResNet-18 on the labels alone, with none of this package's code."""

import argparse
import json
from pathlib import Path

import pandas as pd
import timm
import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

SIDE, BATCH, PEAK_RATE = 128, 32, 5e-4
JITTER = v2.Compose([v2.RandomAffine(4.6, (0.05, 0.05)), v2.ColorJitter(0.2, 0.2)])


def pictures(folder: Path, names: pd.Series) -> Tensor:
    resize = v2.Resize((SIDE, SIDE))
    return torch.stack([resize(decode_image(str(folder / n), ImageReadMode.RGB)) for n in names])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    for name, default in {"labels": 250, "seed": 0, "steps": 700}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    table = pd.read_csv(args.table)
    train, test = table[table["order"] < args.labels], table[table["split"] == "test"]
    x, y = pictures(args.table.parent, train["file"]), torch.tensor(train["y"].to_numpy("float32"))

    resnet = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=1)
    pixels = timm.data.resolve_model_data_config(resnet)
    scaling = v2.ToDtype(torch.float32, scale=True), v2.Normalize(pixels["mean"], pixels["std"])
    network = torch.nn.Sequential(*scaling, resnet).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    adam = torch.optim.AdamW(network.parameters(), fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(adam, PEAK_RATE, args.steps, pct_start=0.1)
    for rows in torch.randint(len(y), (args.steps, BATCH)):
        batch = torch.stack([JITTER(picture) for picture in x[rows]])
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            guess = network(batch.contiguous(memory_format=torch.channels_last)).flatten()
        adam.zero_grad()
        (guess - (y[rows] - y.mean()) / y.std()).abs().mean().backward()
        adam.step()
        cycle.step()

    with torch.no_grad():
        parts = map(network.eval(), pictures(args.table.parent, test["file"]).split(64))
        guess = torch.cat(list(parts)).flatten() * y.std() + y.mean()
    print(json.dumps({"mae": float((test["y"] - guess.numpy()).abs().mean())}))


if __name__ == "__main__":
    main()
