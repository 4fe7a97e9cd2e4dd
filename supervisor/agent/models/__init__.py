"""Language models: the interface that the loop and flows use, and its implementations.

interface           the `Model` protocol, with its request, reply and error
providers           makes a model from PROVIDER:NAME and the environment
retry               wraps several models as one that retries and falls back
scripted            a model for tests
http_model          a model behind an HTTP endpoint; `failures` classifies its errors
openai_chat         OpenAI's wire format; `anthropic_messages` is Anthropic's
reply_builder       collects a streamed reply
normalise           puts messages and tool schemas in a form that every provider accepts
estimate            estimates tokens
"""
