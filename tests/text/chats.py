"""Chat helpers that use the small byte-level vocabulary."""

from ov_frontend.text.chat.template import ChatTemplate
from ov_frontend.text.tokenizer import Tokenizer
from tests.text.vocabularies import BPE_CONTROLS, get_token_texts, make_bpe_file


def make_user_message(content):
    return {"role": "user", "content": content}


def tokenize_chat(messages, template=None, file=None, **options):
    file = file or make_bpe_file()
    return ChatTemplate(file, Tokenizer(file)).tokenize_messages(messages, chat_template=template, **options)


def detokenize_ids(ids):
    return Tokenizer(make_bpe_file()).detokenize(ids)


def find_control_tokens(ids):
    return [token for token in get_token_texts(make_bpe_file(), ids) if token in BPE_CONTROLS]
