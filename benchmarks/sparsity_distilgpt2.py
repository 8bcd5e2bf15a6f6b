"""Sparsity of the pretrained distilbert/distilgpt2 on the docstrings of Python's standard library."""

import inspect
import time
from importlib import import_module

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import actlab

NAME = "distilbert/distilgpt2"
MODULES = ["argparse", "calendar", "decimal", "difflib", "doctest", "heapq", "pdb", "smtplib", "statistics"]

text = "\n\n".join(inspect.getdoc(import_module(name)) or "" for name in MODULES)
tokens = torch.tensor(
    AutoTokenizer.from_pretrained(NAME)(text, truncation=True, max_length=2048)["input_ids"]
)
batches = tokens.view(-1, 256).split(4)
model = AutoModelForCausalLM.from_pretrained(NAME)
start = time.perf_counter()
print(actlab.sparsity(model, batches))
print(f"{len(tokens)} tokens in {time.perf_counter() - start:.1f} s")
