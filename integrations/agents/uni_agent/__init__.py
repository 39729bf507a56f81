"""Records uni-agent's episodes.

An episode spans three processes: the framework's worker, a gateway actor, and often a Ray task for the runner. The
gateway has the ids, so it records the whole rollout, and the other two send it reports.
"""
