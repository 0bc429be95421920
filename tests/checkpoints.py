"""Folders as the hub would hold them, with random weights."""

import string

import transformers as T
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from optimum_ext import samples

TEMPLATE = (
    "{% for message in messages %}USER: {% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}<image>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endfor %} ASSISTANT:"
)


def tokenizer(**options):
    """One token a character, in the sample models' vocabulary."""
    words = ["<pad>", "<s>", "</s>", "<unk>", *string.printable[:95], "\n", "<image>"]
    core = Tokenizer(models.WordLevel({word: place for place, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(["<image>"])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    names = ["input_ids", "attention_mask"]
    return T.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **special, **options)


def llava_next(folder, model=None):
    (model or samples.vlm("llava_next")).save_pretrained(folder)
    pictures = T.LlavaNextImageProcessor(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}, image_grid_pinpoints=samples.PINPOINTS
    )
    T.LlavaNextProcessor(
        pictures, tokenizer(), patch_size=4, vision_feature_select_strategy="default", chat_template=TEMPLATE,
        num_additional_image_tokens=1,
    ).save_pretrained(folder)  # fmt: skip
    return folder
