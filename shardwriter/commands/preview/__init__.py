"""`shardwriter preview`: writes one HTML page that shows a dataset.

`content` gathers the thumbnails and figures as JSON, and `latents` decodes a few latents for it. `page` puts that
JSON into `page.html`, where `page.js` draws it.
"""

from shardwriter.commands.preview.page import preview

__all__ = ["preview"]
