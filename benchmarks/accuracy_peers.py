"""The half of accuracy.py that runs in the peers' environment: it saves their answers."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers


def run_llama_cpp(job: dict[str, Any], folder: Path) -> None:
    import llama_cpp

    for file in job["files"]:
        model = llama_cpp.Llama(
            file,
            n_ctx=len(job["tokens"]),
            n_threads=job["threads"],
            n_threads_batch=job["threads"],
            logits_all=True,
            verbose=False,
        )
        model.eval(job["tokens"])
        np.save(folder / f"{Path(file).name}.npy", model.scores[: len(job["tokens"])])
        model.close()


def widen_while_running(module: Any) -> None:
    """Compute in float32, though only one module's weights are held so at a time."""
    stored = [(weight, weight.data) for weight in module.parameters(recurse=False)]

    def widen(*_: object) -> None:
        for weight, values in stored:
            weight.data = values.float()

    def narrow(*_: object) -> None:
        for weight, values in stored:
            weight.data = values

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(narrow)


def run_transformers(job: dict[str, Any], folder: Path) -> None:
    torch.set_num_threads(job["threads"])
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["checkpoint"])
    model = transformers.AutoModelForCausalLM.from_pretrained(job["checkpoint"], dtype="auto")
    for module in model.modules():
        widen_while_running(module)
    np.save(folder / "transformers.npy", model(torch.tensor([job["tokens"]])).logits[0].numpy())
    replies = []
    for prompt in job["prompts"]:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        [tokens] = model.generate(**inputs, do_sample=False, max_new_tokens=job["reply_tokens"])
        reply = tokens[inputs["input_ids"].shape[1] :]
        replies.append(tokenizer.decode(reply, skip_special_tokens=True))
    (folder / "replies.json").write_text(json.dumps(replies))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    if job["files"]:
        run_llama_cpp(job, folder)
    run_transformers(job, folder)
