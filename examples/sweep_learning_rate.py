"""Trains once for each learning rate, and compares held-out perplexities. Run it again to resume.

python examples/sweep_learning_rate.py demo corpus runs/sweep 0.05 0.1 0.2 0.4
"""

import sys

import bilm_jax

config, corpus, out, *rates = sys.argv[1:]


def show_evaluation(run):
    if "heldout_perplexity" in run.metrics:
        print(f"  step {run.step}: perplexity {run.metrics['heldout_perplexity']}")


perplexities = {}
for rate in rates:
    print(f"Learning rate {rate}")
    result = bilm_jax.train(
        bilm_jax.load_config(config, {"optimizer.learning_rate": float(rate)}),
        corpus,
        f"{out}/{rate}",
        hooks=[show_evaluation],
    )
    if result.state == "finished":  # a rate that is too high may diverge
        perplexities[rate] = result.heldout_perplexity

print(f"The best learning rate is {min(perplexities, key=perplexities.get)}")
