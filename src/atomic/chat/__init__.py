"""From messages to a prompt, and from a reply's text to its reasoning, answer and tool calls."""
