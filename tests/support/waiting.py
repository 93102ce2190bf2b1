"""The mark for a tool that waits. Release 0.2.0, which writes samples, has none and lets any tool wait."""

import greenroom.state

workflow = getattr(greenroom.state, "workflow", lambda function: function)
