"""Compares LocateAnything's answers and time under our attention and under SDPA, in its modes `fast` and `hybrid`.

    python locate_anything.py CHECKPOINT IMAGE "a red car"

We could not run this: it is written from the model's published inference code, and needs the model's own
requirements. It executes the code that comes with the checkpoint.
"""

import argparse
import time
from typing import Any

import torch

from attn_sm120_fwd.compat import magi


def answers(checkpoint: str, image_path: str, query: str, implementation: str) -> dict[str, tuple[Any, float]]:
    import transformers
    from PIL import Image

    trusted = {"trust_remote_code": True}
    config = transformers.AutoConfig.from_pretrained(checkpoint, **trusted)
    config.text_config._attn_implementation = implementation
    model = transformers.AutoModel.from_pretrained(checkpoint, config=config, torch_dtype=torch.bfloat16, **trusted)
    layers = {type(module).__name__ for module in model.language_model.modules() if hasattr(module, "q_proj")}
    print(f"{implementation}: the attention layers are {', '.join(sorted(layers))}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, **trusted)
    processor = transformers.AutoProcessor.from_pretrained(checkpoint, **trusted)

    image, prompt = (
        Image.open(image_path).convert("RGB"),
        f"Locate all the instances that match the following description: {query}.",
    )
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}]
    text = processor.py_apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[text], images=[image], return_tensors="pt").to("cuda")
    inputs["pixel_values"] = inputs["pixel_values"].bfloat16()
    model, results = model.cuda().eval(), {}
    for mode in ("fast", "hybrid") * 2:  # the second round is the one that counts
        start = time.perf_counter()
        with torch.no_grad():
            answer = model.generate(
                **inputs,
                tokenizer=tokenizer,
                generation_mode=mode,
                use_cache=True,
                max_new_tokens=2048,
                do_sample=False,
            )
        torch.cuda.synchronize()
        results[mode] = answer, time.perf_counter() - start
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("checkpoint", "image", "query"):
        parser.add_argument(name)
    options = parser.parse_args()
    magi.install()
    for implementation in ("magi", "sdpa"):
        for mode, (answer, seconds) in answers(
            options.checkpoint, options.image, options.query, implementation
        ).items():
            print(f"{implementation}, {mode}: {seconds:.2f} s\n  {answer}")


if __name__ == "__main__":
    main()
