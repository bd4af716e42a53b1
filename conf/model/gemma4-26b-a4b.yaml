name: gemma4-26b-a4b
published: google/gemma-4-26B-A4B
path: ${.published}
