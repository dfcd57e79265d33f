// A circular, doubly linked list that runs through its members, so that joining and leaving it allocate
// nothing and cannot fail. The list itself is one more Link, which has no owner.
#pragma once

struct Link {
    Link *prev = this;
    Link *next = this;
    void *owner = nullptr;

    Link() = default;
    Link(const Link &) = delete;
    ~Link() { unlink(); }

    // For a list, that it is empty. For a member, that it is in no list.
    bool alone() const { return next == this; }

    void append(Link &member) {
        member.prev = prev;
        member.next = this;
        prev->next = &member;
        prev = &member;
    }

    void unlink() {
        prev->next = next;
        next->prev = prev;
        prev = next = this;
    }
};
