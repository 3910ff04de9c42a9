"""An OpenAI endpoint over a sharded model.

`app` has the routes, which read a request (`fields`), make prompts of it, and shape its answers (`replies`). `engine`
hands the prompts to transformers' continuous batching, with a `sampler` for each, and turns tokens into `text`.
"""
