"""The self-audit: a share of finished answers is scored again, and a replica that proves wrong is restarted.

The `Auditor` keeps a `Record` of each answer that it has picked. An `Inquiry` has `Witness`es score it, and gathers
`Evidence` until `judge` can name who is wrong.
"""
