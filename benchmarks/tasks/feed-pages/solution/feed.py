from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True)
class Post:
    id: int
    minute: int
    text: str


class Feed:
    def __init__(self):
        self._posts, self._ids = {}, count(1)

    def add(self, minute, text):
        """Imported posts may be older than those already here."""
        post = Post(next(self._ids), minute, text)
        self._posts[post.id] = post
        return post

    def remove(self, post):
        del self._posts[post.id]

    def all(self):
        return sorted(self._posts.values(), key=lambda post: -post.minute)

    def page(self, size, cursor=None):
        if size < 1:
            raise ValueError("a page holds at least one post")
        posts = self.all()
        if cursor is not None:
            minute, number = map(int, cursor.split(":"))
            posts = [post for post in posts if (-post.minute, post.id) > (-minute, number)]
        if len(posts) <= size:
            return posts, None
        return posts[:size], f"{posts[size - 1].minute}:{posts[size - 1].id}"
