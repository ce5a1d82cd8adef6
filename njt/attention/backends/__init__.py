"""One module per backend, each with the same three functions.

- `unsupported_reasons(facts, environment)` yields each reason why it cannot run the call.
- `reads_gaps(call)` says whether it reads keys with gaps in place.
- `run(call)` gives the output, and the lse and max scores if they are wanted.
"""
