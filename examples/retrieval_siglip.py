"""Attacks SigLIP's image-text retrieval, with its embeddings lifted to the hyperboloid.

    pip install ".[clip]" transformers sentencepiece protobuf
    python examples/retrieval_siglip.py captions_val2017.json val2017/ --images 64

SigLIP was not trained in hyperbolic space. This shows how to wrap any dual encoder, and says nothing about HyCoCLIP.
"""

import argparse

import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import geoattack as ga

NAME = "google/siglip-base-patch16-224"


def lifted_siglip(device: str) -> ga.models.DualEncoder:
    network, tokenizer = AutoModel.from_pretrained(NAME).to(device), AutoTokenizer.from_pretrained(NAME)

    def lift(features: torch.Tensor) -> torch.Tensor:
        """Every point lies at distance 1 from the origin, so the ranking is that of SigLIP's own cosines."""
        return ga.lorentz.expmap0(functional.pad(functional.normalize(features.float()), (1, 0)))

    def encode_image(pixels: torch.Tensor) -> torch.Tensor:
        return lift(network.vision_model(pixel_values=2 * pixels - 1).pooler_output)

    def encode_text(texts: list[str]) -> torch.Tensor:
        tokens = tokenizer(texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt")
        return lift(network.text_model(input_ids=tokens.input_ids.to(device)).pooler_output)

    return ga.models.DualEncoder(encode_image, encode_text, "lorentz", device=device, samples_interact=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("annotations", help="a COCO caption file or a Karpathy split file")
    parser.add_argument("folder", help="the folder of its images")
    parser.add_argument("--images", type=int, default=64, help="how many images to take")
    parser.add_argument("--eps", type=float, default=2.4, help="the budget, in 255ths")
    parser.add_argument("--steps", type=int, default=5, help="steps of eps/4, for PGD and PAGD")
    parser.add_argument("--attacks", nargs="+", default=["fgsm", "agsm", "pgd", "pagd"])
    parser.add_argument("--objective", choices=["gallery", "batch"], default="gallery")
    parser.add_argument("--out", default="retrieval_siglip.json")
    arguments = parser.parse_args()

    data = ga.data.read_captions(arguments.annotations, arguments.folder)[: arguments.images]
    report = ga.evaluate_retrieval(
        lifted_siglip("cuda" if torch.cuda.is_available() else "cpu"),
        data,
        eps=arguments.eps / 255,
        attacks=arguments.attacks,
        objective=arguments.objective,
        steps=arguments.steps,
        step_share=1 / 4,
        shift="previous",
        progress=lambda done, total: print(f"{done} of {total}", flush=True),
    )
    report.save(arguments.out)
    print(report)


if __name__ == "__main__":
    main()
