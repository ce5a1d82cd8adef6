"""One module per backend, each with the same three functions.

- `objections(problem, environment)` yields each reason why it cannot give the call's meaning.
- `reads_gaps(call)` says whether it reads keys with gaps in place.
- `run(call)` gives the output, and the lse and max scores if they are wanted.
"""
