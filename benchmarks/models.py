"""The parts of some hybrid models, as `kvtier doctor --model` finds them in transformers' default configs."""

from kvtier import Part

MODELS = {
    "Qwen3.5": (
        Part("kv", 8, (2, 4, 256), "bfloat16"),
        Part("conv", 24, (8192, 4), "bfloat16", state=True),
        Part("recurrent", 24, (32, 128, 128), "float32", state=True),
    ),
    "gpt-oss": (Part("kv", 18, (2, 8, 64), "bfloat16"), Part("window", 18, (2, 8, 64), "bfloat16", window=128)),
    "DeepSeek-V4-Flash": (
        Part("window", 43, (1, 512), "bfloat16", window=128),
        Part("coarse", 23, (512,), "bfloat16", every=128),
        Part("fine", 20, (512,), "bfloat16", every=4),
        Part("indexer", 20, (128,), "bfloat16", every=4),
        Part("coarse_tail", 23, (128, 1024), "bfloat16", state=True),
        Part("fine_tail", 20, (8, 2048), "bfloat16", state=True),
        Part("indexer_tail", 20, (8, 512), "bfloat16", state=True),
    ),
}
