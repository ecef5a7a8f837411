"""`shardwriter preview`: writes one HTML page that shows a dataset.

`content` gathers the thumbnails and figures as JSON, `page` puts that into `page.html`, and `page.js` draws it.
"""

from shardwriter.commands.preview.page import preview

__all__ = ["preview"]
