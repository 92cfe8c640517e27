"""GPT-2 for `finetune.py`: the model, its files, and its conversion to int8."""
