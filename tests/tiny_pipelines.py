"""Whole diffusers pipelines with tiny random weights, and tokenizers that are made offline.

    def test_something(saved_pipeline):                 # a session fixture in conftest.py
        folder = saved_pipeline("QwenImagePipeline")    # shared, so a test must not change it

`make(name)` gives the pipeline itself, and `PARTS` lists the names. A VAE has 4 latent channels and a stride of 8, and
FLUX.2's packs those into 16 channels at a stride of 16. Sana's has a stride of 32.
"""

import string

import diffusers
import tokenizers
import torch
import transformers

WIDTH = 16  # of every text encoder's hidden states, but for SD3's T5

# Tokenizers

# The words of the pipelines' templates are one token each, as in the real vocabularies. Qwen-Image counts on that,
# since it drops a fixed number of tokens.
_WORDS = """system\nuser\nassistant\nDescribe the image by detailing the color, shape, size, texture, quantity, text,
 spatial relationships of the objects and background: key features input (color objects, background), then explain how
 the user's instruction should alter or modify. Generate a new that meets requirements while maintaining consistency
 with original where appropriate. Picture photo cat dog far too long"""
_SPECIAL = "<|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> <bos>".split()
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content if message.content is string else message.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if not enable_thinking %}no{% endif %}{% endif %}"
)
VOCABULARY = 512


def clip_tokenizer(length=77):
    letters = string.ascii_lowercase + string.digits
    words = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: at for at, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=length)


def t5_tokenizer():
    pieces = ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase, *string.digits)
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)


def qwen_tokenizer():
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        [_WORDS], VOCABULARY, new_special_tokens=_SPECIAL, show_progress=False
    )
    tokenizer.chat_template = _CHAT
    return tokenizer


def tokenizer_with_bos(padding_side):
    """Stands for Gemma's, Llama's and Mistral's."""
    backend = qwen_tokenizer().backend_tokenizer
    first = ("<bos>", backend.token_to_id("<bos>"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<bos> $A", special_tokens=[first])
    special = {"bos_token": "<bos>", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, padding_side=padding_side, chat_template=_CHAT, **special
    )


# Text encoders, each with its tokenizer

_SIZES = {"hidden_size": WIDTH, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
_LANGUAGE = _SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "head_dim": 8}


def clip(suffix="", kind="CLIPTextModel", length=77):
    config = transformers.CLIPTextConfig(
        vocab_size=74, bos_token_id=72, eos_token_id=73, max_position_embeddings=length, projection_dim=8, **_SIZES
    )
    return {f"text_encoder{suffix}": getattr(transformers, kind)(config), f"tokenizer{suffix}": clip_tokenizer(length)}


def two_projected_clips(length=77):
    return clip("", "CLIPTextModelWithProjection", length) | clip("_2", "CLIPTextModelWithProjection", length)


def t5(suffix="", kind="T5", width=WIDTH):
    sizes = {"vocab_size": 40, "d_model": width, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    model = getattr(transformers, f"{kind}EncoderModel")(getattr(transformers, f"{kind}Config")(**sizes))
    return {f"text_encoder{suffix}": model, f"tokenizer{suffix}": t5_tokenizer()}


def gemma():
    model = transformers.Gemma2Model(transformers.Gemma2Config(**_LANGUAGE))
    return {"text_encoder": model, "tokenizer": tokenizer_with_bos("left")}


def qwen3(kind, layers):
    config = transformers.Qwen3Config(**_LANGUAGE | {"num_hidden_layers": layers})
    return {"text_encoder": getattr(transformers, kind)(config), "tokenizer": qwen_tokenizer()}


def qwen_vl():
    tokenizer = qwen_tokenizer()
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_LANGUAGE | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0},
        vision_config=vision,
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in marks.items()},
    )
    return {"text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config), "tokenizer": tokenizer}


def mistral():
    vision = _SIZES | {"model_type": "pixtral", "head_dim": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Mistral3Config(
        text_config=_LANGUAGE | {"model_type": "mistral", "num_hidden_layers": 32}, vision_config=vision
    )
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(), tokenizer_with_bos("left"), chat_template=_CHAT
    )
    return {"text_encoder": transformers.Mistral3ForConditionalGeneration(config), "tokenizer": processor}


# VAEs


def vae(kind="AutoencoderKL", **config):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": [8] * 4, "norm_num_groups": 4, "layers_per_block": 1, "latent_channels": 4}
    return getattr(diffusers, kind)(**blocks, **sizes, **config)


def video_vae(kind):
    statistics = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 0.5, 2.0, 1.0]}
    return getattr(diffusers, kind)(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)


def flow(autoencoder=None):
    autoencoder = autoencoder or vae(scaling_factor=0.36, shift_factor=0.12)
    return {"vae": autoencoder, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}


def diffusion():
    return {"vae": vae(), "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)}


# Families

_DIT = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
_FLUX = _DIT | {"in_channels": 16, "num_single_layers": 1, "joint_attention_dim": WIDTH, "axes_dims_rope": (4, 6, 6)}


def unet(**config):
    return diffusers.UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        block_out_channels=[8],
        norm_num_groups=4,
        layers_per_block=1,
        attention_head_dim=2,
        sample_size=8,
        **config,
    )


def sd():
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return clip() | diffusion() | unchecked | {"unet": unet(cross_attention_dim=WIDTH)}


def sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
    denoiser = unet(cross_attention_dim=2 * WIDTH, projection_class_embeddings_input_dim=6 * 2 + 8, **added)
    return clip() | clip("_2", "CLIPTextModelWithProjection") | diffusion() | {"unet": denoiser}


def sd3():
    widths = {"joint_attention_dim": 40, "caption_projection_dim": 32, "pooled_projection_dim": 16}
    denoiser = diffusers.SD3Transformer2DModel(in_channels=4, out_channels=4, **widths, **_DIT)
    return two_projected_clips() | t5("_3", width=40) | flow() | {"transformer": denoiser}


def flux():
    denoiser = diffusers.FluxTransformer2DModel(pooled_projection_dim=WIDTH, **_FLUX)
    return clip() | t5("_2") | flow() | {"transformer": denoiser}


def chroma():
    approximator = {"approximator_hidden_dim": 16, "approximator_layers": 1}
    return t5() | flow() | {"transformer": diffusers.ChromaTransformer2DModel(**approximator, **_FLUX)}


def flux2(text, has_guidance):
    sizes = _FLUX | {"joint_attention_dim": 3 * WIDTH, "axes_dims_rope": (4, 4, 4, 4)}
    denoiser = diffusers.Flux2Transformer2DModel(guidance_embeds=has_guidance, **sizes)
    return text | flow(vae("AutoencoderKLFlux2")) | {"transformer": denoiser}


def qwen_image():
    denoiser = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, joint_attention_dim=WIDTH, axes_dims_rope=(4, 6, 6), **_DIT
    )
    return qwen_vl() | flow(video_vae("AutoencoderKLQwenImage")) | {"transformer": denoiser}


def qwen_image_edit():
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 112 * 112})
    processor = transformers.Qwen2VLProcessor(images, qwen_tokenizer(), transformers.Qwen2VLVideoProcessor())
    return qwen_image() | {"processor": processor}


def z_image():
    sizes = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [4, 6, 6]}
    denoiser = diffusers.ZImageTransformer2DModel(in_channels=4, cap_feat_dim=WIDTH, **sizes)
    for token in (denoiser.x_pad_token, denoiser.cap_pad_token):
        torch.nn.init.normal_(token)
    return qwen3("Qwen3Model", 3) | flow() | {"transformer": denoiser}


def wan():
    denoiser = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=WIDTH, ffn_dim=16, **_DIT)
    return t5(kind="UMT5") | flow(video_vae("AutoencoderKLWan")) | {"transformer": denoiser}


def sana():
    levels = {"block_out_channels": [8] * 6, "layers_per_block": [1] * 6, "qkv_multiscales": [()] * 6}
    sides = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in levels.items()}
    autoencoder = diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.41, **sides)
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32}
    denoiser = diffusers.SanaTransformer2DModel(in_channels=4, out_channels=4, caption_channels=WIDTH, **cross, **_DIT)
    return gemma() | flow(autoencoder) | {"transformer": denoiser}


def lumina2():
    sizes = {"hidden_size": 32, "num_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 2, "num_kv_heads": 1}
    denoiser = diffusers.Lumina2Transformer2DModel(in_channels=4, axes_dim_rope=(4, 6, 6), cap_feat_dim=WIDTH, **sizes)
    return gemma() | flow() | {"transformer": denoiser}


def pixart():
    denoiser = diffusers.PixArtTransformer2DModel(sample_size=8, cross_attention_dim=32, caption_channels=WIDTH, **_DIT)
    return t5() | diffusion() | {"transformer": denoiser}


def hidream():
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LANGUAGE))
    text = two_projected_clips(248) | t5("_3") | {"text_encoder_4": llama, "tokenizer_4": tokenizer_with_bos("right")}
    widths = {"caption_channels": [WIDTH, WIDTH], "text_emb_dim": 16, "axes_dims_rope": (4, 6, 6)}
    denoiser = diffusers.HiDreamImageTransformer2DModel(
        patch_size=2, in_channels=4, num_single_layers=1, max_resolution=(8, 8), llama_layers=[0, 1], **widths, **_DIT
    )
    return text | flow() | {"transformer": denoiser}


PARTS = {
    "StableDiffusionPipeline": sd,
    "StableDiffusionXLPipeline": sdxl,
    "StableDiffusion3Pipeline": sd3,
    "FluxPipeline": flux,
    "FluxKontextPipeline": flux,
    "ChromaPipeline": chroma,
    "Flux2Pipeline": lambda: flux2(mistral(), has_guidance=True),
    "Flux2KleinPipeline": lambda: flux2(qwen3("Qwen3ForCausalLM", 29), has_guidance=False),
    "QwenImagePipeline": qwen_image,
    "QwenImageEditPipeline": qwen_image_edit,
    "QwenImageEditPlusPipeline": qwen_image_edit,
    "ZImagePipeline": z_image,
    "WanPipeline": wan,
    "SanaPipeline": sana,
    "Lumina2Pipeline": lumina2,
    "PixArtAlphaPipeline": pixart,
    "PixArtSigmaPipeline": pixart,
    "HiDreamImagePipeline": hidream,
}


def make(name):
    """The pipeline of this class, with the same weights each time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = PARTS[name]()
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipeline = getattr(diffusers, name)(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def save(name, folder):
    make(name).save_pretrained(folder)
    return folder
