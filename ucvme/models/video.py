"""Encoders of [batch, channels, frames, height, width] clips."""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ucvme.errors import UserError, first_line
from ucvme.models.images import Parts, resnet_parts

KINETICS_PIXELS = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)
STILL_FRAMES = 4  # so short a clip is a few chosen moments, and shows no motion in 3-D


def r2plus1d_18(pretrained: bool, weights: str | None) -> Parts:
    """torchvision's R(2+1)D-18, with its Kinetics-400 weights from the web or from a file."""
    from torchvision.models import video  # slow to import

    model, published = video.r2plus1d_18(), video.R2Plus1D_18_Weights.KINETICS400_V1
    if pretrained:
        try:
            if weights is None:
                state = published.get_state_dict(check_hash=True, weights_only=True)
            elif weights.endswith(".safetensors"):
                state = load_file(weights)
            else:
                state = torch.load(weights, map_location="cpu", weights_only=True)
            model.load_state_dict(state)
        except Exception as error:  # network, pickle and key errors share no base
            raise UserError(
                f"Could not load the Kinetics-400 weights of r2plus1d_18: {first_line(error)}\n"
                f"Download {published.url} and give the file with --weights."
            ) from None
    return resnet_parts(model, model.stem)


def motion_picture(clips: Tensor) -> Tensor:
    """What changes where: with its sign between chosen moments, and by its size in a longer clip,
    which starts at any phase. Pixels cancel in such a difference, as their features do not."""
    if clips.shape[2] <= STILL_FRAMES:
        return clips[:, :, -1] - clips[:, :, 0]
    return 2 * (clips - clips.mean(2, keepdim=True)).abs().mean(2)


class Differences(nn.Module):
    """As many pictures as there were frames: their mean, and then each change."""

    def forward(self, clips: Tensor) -> Tensor:
        return torch.cat([clips.mean(2, keepdim=True), clips[:, :, 1:] - clips[:, :, :-1]], dim=2)


class FramesToBatch(nn.Module):
    def forward(self, clips: Tensor) -> Tensor:
        frames = clips.transpose(1, 2).flatten(0, 1)
        return frames.contiguous(memory_format=torch.channels_last)


class TemporalHead(nn.Module):
    """Pools each frame, mixes neighbouring frames, and summarises the clip."""

    WIDTH = 64

    def __init__(self, frame_pool: nn.Module, frame_width: int, frames: int) -> None:
        super().__init__()
        self.frame_pool = frame_pool
        self.frames = frames
        self.mix = nn.Conv1d(frame_width, self.WIDTH, 3, padding=1, padding_mode="replicate")
        self.out = nn.Sequential(nn.Linear(4 * self.WIDTH, 2 * self.WIDTH), nn.SiLU())

    def forward(self, h: Tensor) -> Tensor:
        series = self.mix(self.frame_pool(h).unflatten(0, (-1, self.frames)).mT).float()
        level = series.mean(2, keepdim=True)
        # Motion is the departure from the clip's own mean; its extremes are what EF compares.
        motion = series - level
        summary = [level[..., 0], motion.abs().mean(2), motion.amax(2), motion.amin(2)]
        return self.out(torch.cat(summary, dim=1))


def framewise(image_encoder: Parts, frame_width: int, frames: int, differences: bool) -> Parts:
    """An image encoder on every frame, with a small temporal head."""
    (first, *later), pool = image_encoder
    pictures = nn.Sequential(Differences(), FramesToBatch()) if differences else FramesToBatch()
    return [nn.Sequential(pictures, first), *later], TemporalHead(pool, frame_width, frames)
