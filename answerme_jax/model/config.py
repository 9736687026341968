"""The configuration of an Answer-Me model: its size and its pretrained sources."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from answerme_jax.core.errors import InputError, validate_integer
from answerme_jax.core.t5.network import T5Config
from answerme_jax.model.product_fusion import MOMENT_COUNT
from answerme_jax.model.resnet import ResNetConfig
from answerme_jax.model.vit_encoder import VitEncoderConfig

FUSION_TYPES = ("encoder", "encoder_decoder", "product")


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are the paper's base model, with random initialization.

    Attributes:
        t5: The text encoder and the decoder. Its `dtype` and `remat` apply to the entire model.
        resnet: The image encoder, unless `vit` is set.
        image_size: Images are resized to a square with sides of this many pixels.
        fusion: `encoder`, the paper's `encoder_decoder` ablation, or `product` for a student.
        fusion_layers: The number of transformer layers in the fusion module. `product` has none.
        max_answer_tokens: The decoding limit, including the end token. A new run increases the
            default to its `targets` length.
        vocabulary: The hub name or directory of a T5 vocabulary. None trains one on the data.
            A new run adds 256 byte tokens to it, and increases `t5.vocab_size` to fit them.
        pretrained_t5: A hub name or directory. None selects random initialization.
        pretrained_resnet: The same for the ResNet.
        vit: A ViT to use as the image encoder. `resnet` and `pretrained_resnet` are then unused.
        pretrained_vit: The hub name or directory of a ViT or a BLIP model, of any image size.
    """

    t5: T5Config = field(default_factory=T5Config)
    resnet: ResNetConfig = field(default_factory=ResNetConfig)
    image_size: int = 224
    fusion: str = "encoder"
    fusion_layers: int = 12
    max_answer_tokens: int = 64
    vocabulary: str | None = None
    pretrained_t5: str | None = None
    pretrained_resnet: str | None = None
    vit: VitEncoderConfig | None = None
    pretrained_vit: str | None = None

    def __post_init__(self) -> None:
        if self.fusion not in FUSION_TYPES:
            names = ", ".join(FUSION_TYPES)
            raise InputError(f"fusion must be one of {names}; got {self.fusion!r}")
        if self.t5.dtype not in ("float32", "bfloat16"):
            raise InputError(f"dtype must be float32 or bfloat16; got {self.t5.dtype!r}")
        if self.pretrained_vit and not self.vit:
            raise InputError(
                f"pretrained_vit is {self.pretrained_vit!r}, but vit is None; add "
                "models/vit_encoder.gin after the model's gin file"
            )
        if validate_integer("image_size", self.image_size, 1) % self.image_stride:
            stride_name = "ViT's patch size" if self.vit else "ResNet's stride"
            raise InputError(
                f"image_size must be a multiple of the {stride_name}, {self.image_stride}; "
                f"got {self.image_size}"
            )

    @property
    def image_encoder_name(self) -> str:
        """The first component of the paths of the image encoder's variables."""
        return "vit" if self.vit else "resnet"

    @property
    def image_stride(self) -> int:
        """The ratio of `image_size` to `grid_size`."""
        return self.vit.patch_size if self.vit else self.resnet.stride

    @property
    def grid_size(self) -> int:
        """The height and width of the image encoder's output feature map."""
        return self.image_size // self.image_stride

    @property
    def has_product_fusion(self) -> bool:
        return self.fusion == "product"

    @property
    def image_feature_shape(self) -> tuple[int, int]:
        """The number of feature vectors per image, and their dimension before the projection."""
        channel_count = self.vit.emb_dim if self.vit else self.resnet.widths[-1]
        if self.has_product_fusion:
            return 1, MOMENT_COUNT * channel_count
        return self.grid_size**2, channel_count

    @property
    def architecture(self) -> ModelConfig:
        """A copy that is equal for two models if one can be initialized from the other."""
        return replace(
            self,
            t5=replace(self.t5.architecture, vocab_size=0),  # The embedding can be extended.
            resnet=ResNetConfig() if self.vit else self.resnet,
            image_size=self.image_stride,  # The position tables can be resized.
            max_answer_tokens=0,
            vocabulary=None,
            pretrained_t5=None,
            pretrained_resnet=None,
            pretrained_vit=None,
        )

    def replace_t5(self, **changes: Any) -> ModelConfig:
        """Returns a copy with `changes` applied to the fields of `t5`."""
        return replace(self, t5=replace(self.t5, **changes))

    def to_json(self) -> dict[str, Any]:
        """Returns the fields. Those of an absent ViT are omitted, to keep stored digests valid."""
        fields = asdict(self)
        if not self.vit:
            del fields["vit"], fields["pretrained_vit"]
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> ModelConfig:
        """Inverts `to_json` or `dataclasses.asdict`, followed by JSON serialization."""
        resnet_fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields["resnet"].items()
        }
        nested_configs: dict[str, Any] = {
            "t5": T5Config(**fields["t5"]),
            "resnet": ResNetConfig(**resnet_fields),
            "vit": VitEncoderConfig(**fields["vit"]) if fields.get("vit") else None,
        }
        return cls(**fields | nested_configs)
