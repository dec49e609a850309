"""A script that trains SentencePiece on the lines of standard input, and prints the model.

The trainer answers no signal for minutes, so it runs in a process that can be killed.
"""

import sys

import sentencepiece

REFUSED = 2

if __name__ == "__main__":
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sys.stdin.buffer.read().decode().split("\n")),
            model_writer=sys.stdout.buffer,
            vocab_size=int(sys.argv[1]),
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        print(str(error).rpartition("]")[2].strip(), file=sys.stderr)
        sys.exit(REFUSED)
