"""The parts of `atomic run`: the conversation, its commands, and the drawing of replies."""
