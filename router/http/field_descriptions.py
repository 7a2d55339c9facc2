"""What the OpenAPI document says of the fields of requests.

The APIs share most names, so each is described once. `Shape.name` comes before `name`, and a
description beside the field's declaration comes before both.
"""

from router.api.schema import JsonObject

_SAMPLING = {
    "allowed_token_ids": "Only these tokens may be generated.",
    "bad_words": "Words that must not be generated.",
    "frequency_penalty": "From -2 to 2. Taken off a token's logit for each time it was output.",
    "ignore_eos": "Go on past the model's end-of-sequence token.",
    "include_stop_str_in_output": "Keep the stop string at the end of the text.",
    "logit_bias": "By token id, a number that is added to its logit.",
    "max_tokens": "The most tokens to generate. By default the reply may fill the context.",
    "CompletionRequest.max_tokens": "The most tokens to generate.",
    "min_p": "From 0 to 1. Drop the tokens less likely than this share of the likeliest.",
    "min_tokens": "No stop token or stop string ends the reply before this many tokens.",
    "n": "How many choices to generate for each prompt.",
    "presence_penalty": "From -2 to 2. Taken off the logit of each token that was output.",
    "repetition_penalty": "Above 1, tokens of the prompt and the output become less likely.",
    "skip_special_tokens": "Leave special tokens out of the text. On by default.",
    "stop": "Strings that end the reply.",
    "stop_token_ids": "Tokens that end the reply.",
    "temperature": "0 takes the likeliest token; more is more random. By default the model's own.",
    "top_k": "Sample from only this many of the likeliest tokens. 0 or -1 is all.",
    "top_p": "Sample from the likeliest tokens whose probabilities add up to this.",
}
_PROMPT = {
    "add_generation_prompt": "End the prompt with the opening of an assistant's message.",
    "add_special_tokens": "Let the tokenizer add its own, such as the start-of-sequence token.",
    "cache_salt": "Requests share cached prefixes only if they have the same salt.",
    "chat_template_kwargs": "Variables for the chat template, such as `enable_thinking`.",
    "continue_final_message": "Go on writing the last message, in place of starting a new one.",
    "documents": "For a chat template that takes documents to answer from.",
    "effort": "How much the model should reason, if its chat template can set that.",
    "instructions": "The system prompt.",
    "messages": "The conversation so far, oldest first.",
    "prompt": "The text to tokenise.",
    "CompletionRequest.prompt": "A text or token ids, or a list of either.",
    "ResponsesRequest.input": "A user's message, or the whole conversation as items.",
    "ResponsesRequest.reasoning": "Settings of the model's reasoning.",
    "MessagesRequest.thinking": "Turns the model's reasoning on or off.",
    "PromptParams.thinking": "Turns the model's reasoning on or off.",
    "reasoning_effort": "How much the model should reason, if its chat template can set that.",
    "system": "The system prompt.",
    "tokens": "The token ids to turn into text.",
}
_MESSAGES = {
    "audio": "Must be null: Octavo takes no audio.",
    "Base64ImageSource.data": "The image's file, in base64.",
    "content": "A text, or a list of parts.",
    "ImageBlockParam.source": "Where the image's file is.",
    "image_url": "A data URL, or one under --allowed-media-domains.",
    "Message.name": "Who wrote the message, for a template that shows it.",
    "reasoning": "The reasoning of an earlier reply.",
    "reasoning_content": "The same as `reasoning`.",
    "refusal": "The text with which an earlier reply declined.",
    "role": "Who speaks, such as `user` or `assistant`.",
    "text": "The text itself.",
    "thinking": "The reasoning of an earlier reply.",
    "type": "Which kind of object this is.",
}
_TOOLS = {
    "allowed_tools": "The model is shown only these of the tools.",
    "arguments": "The call's arguments, as a JSON object.",
    "call_id": "The id that joins a call to its result.",
    "custom": "A tool that takes free text, or a call to one.",
    "definition": "The grammar. It is shown to the model, but not enforced.",
    "description": "Tells the model what this is for.",
    "disable_parallel_tool_use": "Allow at most one call in the reply.",
    "format": "The form of the tool's input.",
    "function": "The function, or the call to it.",
    "function_call": "The older form of one entry of `tool_calls`.",
    "grammar": "The grammar of the tool's input.",
    "id": "The id that joins a call to its result.",
    "input": "What the tool was called with.",
    "input_examples": "Examples of valid input, which are shown to the model.",
    "input_schema": "The JSON schema of the tool's input.",
    "is_error": "The tool failed, and the content says how.",
    "mode": "With `required` the model must call one of the tools.",
    "name": "The tool's name.",
    "namespace": "The namespace that holds the tool.",
    "NamespaceSpec.name": "The namespace's name.",
    "output": "What the tool returned.",
    "parallel_tool_calls": "Allow several calls in one reply.",
    "parameters": "The JSON schema of the function's arguments.",
    "strict": "Hold the arguments to the schema with a grammar.",
    "syntax": "The language of `definition`.",
    "tool_call_id": "The id of the call that this message answers.",
    "tool_calls": "The calls that an earlier reply made.",
    "tool_choice": "Whether the model may, must or must not call a tool, or which one.",
    "tool_name": "The tool's name.",
    "tool_use_id": "The id of the call that this block answers.",
    "tools": "The tools that the model may call.",
}
_CONSTRAINTS = {
    "choice": "The reply is one of these strings.",
    "guided_choice": "The reply is one of these strings.",
    "guided_grammar": "The reply follows this grammar, in Lark or GBNF.",
    "guided_json": "The reply is JSON that fits this schema.",
    "guided_regex": "The reply matches this regular expression.",
    "json": "The reply is JSON that fits this schema.",
    "json_object": "The reply is some JSON object.",
    "json_schema": "The schema, when `type` is `json_schema`.",
    "output_config": "The reply's format, and the effort to spend on it.",
    "OutputConfigParam.format": "Holds the reply to a JSON schema.",
    "regex": "The reply matches this regular expression.",
    "response_format": "Holds the reply to JSON, or to a JSON schema.",
    "ResponsesRequest.text": "Settings of the reply's text.",
    "schema": "The JSON schema that the reply must fit.",
    "SchemaFormat.name": "A name for the schema.",
    "structured_outputs": "Holds the reply to one schema, regular expression, list or grammar.",
    "TextOptions.format": "Holds the reply to JSON, or to a JSON schema.",
}
_REPLY = {
    "continuous_usage_stats": "Put the usage so far in every chunk.",
    "display": "With `omitted`, the reasoning is left out of the reply.",
    "echo": "Start the reply with the prompt, or in a chat with the message that it continues.",
    "include": "Further data to put in the reply.",
    "include_reasoning": "Return the model's reasoning beside its answer.",
    "include_usage": "Send a last chunk with the usage.",
    "logprobs": "Return the log-probability of each generated token.",
    "CompletionRequest.logprobs": "Return each token's log-probability and so many alternatives.",
    "prompt_logprobs": "Return each prompt token's log-probability and so many alternatives.",
    "request_id": "Becomes part of the reply's `id`. The header X-Request-Id comes before it.",
    "return_prompt_text": "Return the prompt as the chat template wrote it.",
    "return_token_ids": "Return the token ids of the prompt and of the reply.",
    "return_token_strs": "Return each token's text too.",
    "return_tokens_as_token_ids": "In logprobs, write each token as `token_id:N`.",
    "stream": "Send the reply as it is generated, as server-sent events.",
    "stream_options": "What else a stream carries.",
    "top_logprobs": "With `logprobs`: how many of the likeliest tokens to list at each position.",
}
_DESCRIPTIONS = _SAMPLING | _PROMPT | _MESSAGES | _TOOLS | _CONSTRAINTS | _REPLY


def describe_fields(shapes: dict[str, JsonObject]) -> None:
    """Fill in the descriptions that these JSON schemas lack."""
    for shape, schema in shapes.items():
        for name, field in schema.get("properties", {}).items():
            if text := _DESCRIPTIONS.get(f"{shape}.{name}") or _DESCRIPTIONS.get(name):
                field.setdefault("description", text)
