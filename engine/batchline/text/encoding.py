from batchline.text.tokenizer import read_tokenizer_json as read_tokenizer_json  # MOVED
from batchline.text.tokenizer import TextEncoder as TextEncoder  # MOVED
