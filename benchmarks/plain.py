"""The loops that one would write from the libraries' tutorials, to measure histoslam against."""

import os

import cv2
import numpy as np
import openslide
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchstain.base.normalizers import MacenkoNormalizer
from torchvision import transforms

PREPARE = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


# The stain reference that histoslam maps to, so that the outputs can be compared.
NORMALIZER = MacenkoNormalizer(backend="torch")
NORMALIZER.HERef = torch.tensor([[0.5102, 0.1929], [0.7607, 0.8715], [0.4013, 0.4509]])
NORMALIZER.maxCRef = torch.tensor([1.9478, 1.0650])


def normalize_macenko(tile):
    return NORMALIZER.normalize(torch.tensor(tile).permute(2, 0, 1), Io=255, stains=False)[0].byte().numpy()


def iter_slide_tiles(path):
    """Yield each accepted tile's corner and normalized pixels. Like the papers, it skips the background."""
    slide = openslide.OpenSlide(path)
    size_px = round(256 / float(slide.properties.get("openslide.mpp-x", 0.5)))
    overview = np.asarray(slide.read_region((0, 0), slide.level_count - 1, slide.level_dimensions[-1]))[
        ..., :3
    ]
    scale = slide.level_downsamples[-1]
    for y in range(0, slide.dimensions[1] - size_px + 1, size_px):
        for x in range(0, slide.dimensions[0] - size_px + 1, size_px):
            footprint = overview[
                int(y / scale) : int((y + size_px) / scale), int(x / scale) : int((x + size_px) / scale)
            ]
            if np.median(footprint, axis=(0, 1)).sum() <= 660:
                tile = cv2.resize(
                    np.asarray(slide.read_region((x, y), 0, (size_px, size_px)).convert("RGB")), (512, 512)
                )
                if (cv2.Canny(tile, 40, 100) > 0).mean() >= 0.04:
                    yield (x, y), normalize_macenko(tile)


def write_tiles(tiles, directory):
    """Write `tiles` as JPEG files, and return their number."""
    options = [cv2.IMWRITE_JPEG_QUALITY, 90]
    return sum(
        cv2.imwrite(f"{directory}/{index}.jpg", tile[..., ::-1], options) for index, tile in enumerate(tiles)
    )


def draw_map(corners, probabilities, path):
    from matplotlib.figure import Figure

    figure = Figure()
    figure.subplots().scatter(*np.transpose(corners), c=probabilities, marker="s")
    figure.savefig(path)


class TileFiles(Dataset):
    def __init__(self, files, labels, flips=False):
        self.files, self.labels = files, labels
        mirror = [transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()] * flips
        self.prepare = transforms.Compose([transforms.Resize(224), *mirror, *PREPARE])

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.prepare(Image.open(self.files[index]).convert("RGB")), int(self.labels[index])


def make_loader(tiles, batch_size, device, **options):
    """On a CPU, worker processes would only take cores from the network."""
    gpu = device == "cuda"
    return DataLoader(tiles, batch_size, num_workers=os.cpu_count() * gpu, pin_memory=gpu, **options)


@torch.inference_mode()
def embed(network, files, device="cpu"):
    network.eval().to(device)
    batches = make_loader(TileFiles(files, np.zeros(len(files))), 128 if device == "cuda" else 32, device)
    return np.concatenate([network(images.to(device)).cpu().numpy() for images, _ in batches])


def finetune(network, files, labels, *, steps, batch_size, trainable_share=1.0, device="cpu"):
    """Return `network`, which has its head, after training. The same layers are frozen as in histoslam."""
    network.train().to(device)
    layers, parameter_count = list(network.parameters())[::-1], 0
    total = sum(layer.numel() for layer in layers)
    for layer in layers:
        layer.requires_grad_(parameter_count < trainable_share * total)
        parameter_count += layer.numel()
    optimizer = torch.optim.Adam([layer for layer in layers if layer.requires_grad], 1e-4)
    tiles = TileFiles(files, labels, flips=True)
    sampler = RandomSampler(tiles, num_samples=steps * batch_size)
    for images, batch_labels in make_loader(tiles, batch_size, device, sampler=sampler):
        optimizer.zero_grad()
        logits = network(images.to(device, non_blocking=True))
        torch.nn.functional.cross_entropy(logits, batch_labels.to(device, non_blocking=True)).backward()
        optimizer.step()
    return network.eval()


def write_tile_files(stores, directory):
    """Write each store's tiles as JPEG files, as other pipelines store them, and return the paths."""
    directory.mkdir(exist_ok=True)
    files = []
    for index, store in enumerate(stores):
        for tile in range(len(store)):
            files.append(directory / f"{index}_{tile}.jpg")
            files[-1].write_bytes(store.read_jpeg(tile))
    return files
