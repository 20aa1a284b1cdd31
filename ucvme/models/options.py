"""The settings that say what an encoder is."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from ucvme.setting import setting


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """The encoder."""

    encoder: str = setting("A timm model, small_cnn, r2plus1d_18, or mlp for tables.")
    pretrained: bool = setting("Start from the encoder's published weights.", True)
    weights: str | None = setting("Local file of encoder weights, in place of a download.", None)
    pixel_statistics: Literal["encoder", "data"] = setting(
        "Scale pixels as the encoder's makers did, or by your own images.", "data"
    )
    depth: int | None = setting("Leading stages of an image encoder to keep. Unset: all.", None, 1)
    frame_differences: bool = setting(
        "An image encoder sees a clip's mean frame and its changes, not its frames.", False
    )
    frozen_stages: int = setting("Leading encoder stages that stay fixed and shared.", low=0)
    adapter_rank: int = setting("Train adapters of this rank, not a transformer itself.", 0, 0, 256)
    token_drop: float = setting(
        "Share of a transformer's patches that training skips.", 0.0, 0, 0.9
    )
    small_heads: bool = setting("Start the heads at a tenth of torch's usual weights.", False)
    dropout: float = setting("Dropout rate.", low=0, high=0.95)
    dropout_stages: int = setting("Last encoder stages that dropout precedes.", low=0)
    checkpoint_activations: bool = setting("Recompute activations to save memory.", False)

    def encoder_settings(self) -> dict[str, Any]:
        """These settings alone, even of a whole `Config`."""
        return {entry.name: getattr(self, entry.name) for entry in fields(EncoderOptions)}
