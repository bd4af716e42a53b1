"""Between text and tokens: the tokenizer, stop strings and streaming."""
