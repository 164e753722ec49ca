from collections import Counter, deque


class Limiter:
    def __init__(self, calls, seconds, clock):
        if calls < 1 or seconds <= 0:
            raise ValueError("calls and seconds must be positive")
        self.calls, self.seconds, self.clock = calls, seconds, clock
        self.recent, self.counts = deque(), Counter()

    def allow(self, client):
        if self.retry_after(client):
            return False
        self.recent.append((self.clock() + self.seconds, client))
        self.counts[client] += 1
        return True

    def retry_after(self, client):
        now = self._expire()
        if self.counts[client] < self.calls:
            return 0
        return next(until for until, who in self.recent if who == client) - now

    def __len__(self):
        self._expire()
        return len(self.counts)

    def _expire(self):
        now = self.clock()
        while self.recent and self.recent[0][0] <= now:
            self.counts -= Counter([self.recent.popleft()[1]])
        return now
