"""The Python state that a function reads, for a graph that holds that function as one node.

- `calls`: watches the code that runs, and stops a call that no graph could repeat.
- `walk`: follows what that code names, and undoes what it changes.
- `snapshot`: the state at one time, which a guard compares with the present.
- `places`: reads, writes and saves one attribute, cell or container.
"""
