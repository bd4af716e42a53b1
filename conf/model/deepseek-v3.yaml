name: deepseek-v3
published: deepseek-ai/DeepSeek-V3
path: ${.published}
