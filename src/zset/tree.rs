//! An order-statistic B+ tree. It holds no order of its own: each search brings a predicate that is true of a prefix.
//! A small tree is one flat leaf.
//!
//! `partition_leaf` prefetches a leaf. Without that, `ZCOUNT` on a million members takes 21% longer.

use std::ops::Range;
use std::sync::Arc;

use super::footprint::ARC_BYTES;
use super::records::Place;
use super::{Order, allocated};

/// The most items in a leaf, and children in a branch.
const WIDTH: usize = if cfg!(test) { 8 } else { 64 };

/// An entry. The score is repeated here so that a search reads a member only to break a tie.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(super) struct Item {
    pub score: f64,
    pub place: Place,
}

enum Node {
    Leaf(Vec<Item>),
    /// Shared between copies of a tree until one of them writes below it.
    Branch(Arc<Branch>),
}

struct Branch {
    /// `floors[i]` is at most every item of child `i`, and above every item before it. Searches skip the first.
    floors: Vec<Item>,
    counts: Vec<u32>,
    children: Vec<Node>,
}

pub(super) struct Tree {
    root: Node,
    /// The heap bytes of every node but a root leaf.
    node_bytes: usize,
}

/// Every node but a root leaf has room for exactly `WIDTH`, which makes its size a constant.
fn full_width<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut wide = Vec::with_capacity(WIDTH);
    wide.extend(items);
    wide
}

fn partition(items: &[Item], before: &impl Fn(Item) -> bool) -> usize {
    items.partition_point(|item| before(*item))
}

/// As `partition`, for memory that is likely cold: reading every cache line first overlaps the misses,
/// which a binary search would take one after another.
fn partition_leaf(items: &[Item], before: &impl Fn(Item) -> bool) -> usize {
    std::hint::black_box(items.chunks(5).fold(0, |sum, line| sum ^ line[0].place));
    partition(items, before)
}

impl Branch {
    fn of(children: impl IntoIterator<Item = Node>) -> Arc<Self> {
        let children = full_width(children);
        let floors = full_width(children.iter().map(Node::floor));
        Arc::new(Self { floors, counts: full_width(children.iter().map(Node::count)), children })
    }

    fn child_for(&self, before: &impl Fn(Item) -> bool) -> usize {
        partition(&self.floors[1..], before)
    }

    /// The child that holds `rank`, and the rank at which that child starts.
    fn child_at(&self, rank: usize) -> (usize, usize) {
        let mut child = 0;
        let mut start = 0;
        while child + 1 < self.counts.len() && start + self.counts[child] as usize <= rank {
            start += self.counts[child] as usize;
            child += 1;
        }
        (child, start)
    }

    fn insert_child(&mut self, at: usize, child: Node) {
        self.floors.insert(at, child.floor());
        self.counts.insert(at, child.count());
        self.children.insert(at, child);
    }

    fn remove_child(&mut self, at: usize) -> (Item, u32, Node) {
        (self.floors.remove(at), self.counts.remove(at), self.children.remove(at))
    }

    /// Drops the child at `at` if it is empty, or joins it to a neighbour if both are sparse.
    fn rebalance(&mut self, at: usize, node_bytes: &mut usize) {
        if self.counts[at] == 0 {
            let (_, _, empty) = self.remove_child(at);
            *node_bytes -= empty.total_bytes();
        } else if self.children[at].width() <= WIDTH / 4 {
            let fits = |left: &usize| {
                let pair = self.children.get(*left..*left + 2);
                pair.is_some_and(|pair| pair[0].width() + pair[1].width() <= WIDTH * 3 / 4)
            };
            if let Some(left) = [at.saturating_sub(1), at].into_iter().find(fits) {
                let (floor, count, right) = self.remove_child(left + 1);
                *node_bytes -= right.own_bytes();
                self.counts[left] += count;
                self.children[left].join(floor, right);
            }
        }
    }
}

impl Clone for Branch {
    fn clone(&self) -> Self {
        let copy = |child: &Node| match child {
            Node::Leaf(items) => Node::Leaf(full_width(items.iter().copied())),
            Node::Branch(branch) => Node::Branch(branch.clone()),
        };
        Self {
            floors: full_width(self.floors.iter().copied()),
            counts: full_width(self.counts.iter().copied()),
            children: full_width(self.children.iter().map(copy)),
        }
    }
}

impl Node {
    fn width(&self) -> usize {
        match self {
            Self::Leaf(items) => items.len(),
            Self::Branch(branch) => branch.children.len(),
        }
    }

    fn count(&self) -> u32 {
        match self {
            Self::Leaf(items) => items.len() as u32,
            Self::Branch(branch) => branch.counts.iter().sum(),
        }
    }

    fn floor(&self) -> Item {
        match self {
            Self::Leaf(items) => items[0],
            Self::Branch(branch) => branch.floors[0],
        }
    }

    fn own_bytes(&self) -> usize {
        let items = allocated(WIDTH * size_of::<Item>());
        match self {
            Self::Leaf(_) => items,
            Self::Branch(_) => {
                allocated(ARC_BYTES + size_of::<Branch>())
                    + items
                    + allocated(WIDTH * 4)
                    + allocated(WIDTH * size_of::<Self>())
            }
        }
    }

    fn total_bytes(&self) -> usize {
        match self {
            Self::Leaf(_) => self.own_bytes(),
            Self::Branch(branch) => self.own_bytes() + branch.children.iter().map(Self::total_bytes).sum::<usize>(),
        }
    }

    /// Takes over the contents of the next node, which is of the same depth and so of the same kind.
    fn join(&mut self, floor: Item, next: Self) {
        match (self, next) {
            (Self::Leaf(items), Self::Leaf(more)) => items.extend(more),
            (Self::Branch(branch), Self::Branch(more)) => {
                let branch = Arc::make_mut(branch);
                let mut more = Arc::unwrap_or_clone(more);
                more.floors[0] = floor;
                branch.floors.append(&mut more.floors);
                branch.counts.append(&mut more.counts);
                branch.children.append(&mut more.children);
            }
            _ => debug_assert!(false, "siblings differ in depth"),
        }
    }

    /// Inserts, and gives the new right sibling if this node filled up and split.
    fn insert(&mut self, item: Item, before: &impl Fn(Item) -> bool, node_bytes: &mut usize) -> Option<Self> {
        let sibling = match self {
            Self::Leaf(items) => {
                let at = partition_leaf(items, before);
                items.insert(at, item);
                // Scores that only rise, as timestamps do, would leave every leaf half empty after an even split.
                let keep = if at == WIDTH - 1 { WIDTH * 7 / 8 } else { WIDTH / 2 };
                (items.len() == WIDTH).then(|| Self::Leaf(full_width(items.drain(keep..))))?
            }
            Self::Branch(branch) => {
                let branch = Arc::make_mut(branch);
                let at = branch.child_for(before);
                branch.counts[at] += 1;
                let split = branch.children[at].insert(item, before, node_bytes)?;
                branch.counts[at] -= split.count();
                branch.insert_child(at + 1, split);
                (branch.children.len() == WIDTH).then(|| {
                    Self::Branch(Arc::new(Branch {
                        floors: full_width(branch.floors.drain(WIDTH / 2..)),
                        counts: full_width(branch.counts.drain(WIDTH / 2..)),
                        children: full_width(branch.children.drain(WIDTH / 2..)),
                    }))
                })?
            }
        };
        *node_bytes += sibling.own_bytes();
        Some(sibling)
    }

    fn remove(&mut self, place: Place, through: &impl Fn(Item) -> bool, node_bytes: &mut usize) {
        match self {
            Self::Leaf(items) => {
                if let Some(at) = position(items, place) {
                    items.remove(at);
                }
            }
            Self::Branch(branch) => {
                let branch = Arc::make_mut(branch);
                let at = branch.child_for(through);
                branch.counts[at] -= 1;
                branch.children[at].remove(place, through, node_bytes);
                branch.rebalance(at, node_bytes);
            }
        }
    }

    fn remove_ranks(&mut self, ranks: Range<usize>, node_bytes: &mut usize) {
        match self {
            Self::Leaf(items) => drop(items.drain(ranks)),
            Self::Branch(branch) => {
                let branch = Arc::make_mut(branch);
                let mut left = ranks.len();
                while left > 0 {
                    let (at, start) = branch.child_at(ranks.start);
                    let from = ranks.start - start;
                    let here = left.min(branch.counts[at] as usize - from);
                    branch.counts[at] -= here as u32;
                    if branch.counts[at] > 0 {
                        branch.children[at].remove_ranks(from..from + here, node_bytes);
                    }
                    branch.rebalance(at, node_bytes);
                    left -= here;
                }
            }
        }
    }

    fn runs(&self, ranks: Range<usize>, order: Order, visit: &mut impl FnMut(&[Item])) {
        let branch = match self {
            Self::Leaf(items) => return visit(&items[ranks]),
            Self::Branch(branch) => branch,
        };
        let (mut at, mut start) = branch.child_at(if order == Order::Ascending { ranks.start } else { ranks.end - 1 });
        loop {
            let end = start + branch.counts[at] as usize;
            branch.children[at].runs(ranks.start.max(start) - start..ranks.end.min(end) - start, order, visit);
            (at, start) = match order {
                Order::Ascending if end < ranks.end => (at + 1, end),
                Order::Descending if start > ranks.start => (at - 1, start - branch.counts[at - 1] as usize),
                _ => return,
            };
        }
    }
}

/// A known item is found by its place: that reads no member, even when every score ties.
fn position(items: &[Item], place: Place) -> Option<usize> {
    items.iter().position(|item| item.place == place)
}

impl Tree {
    pub fn from_sorted(items: &[Item]) -> Self {
        if items.len() < WIDTH {
            return Self { root: Node::Leaf(items.to_vec()), node_bytes: 0 };
        }
        let fill = WIDTH * 7 / 8;
        let mut level: Vec<_> = items.chunks(fill).map(|run| Node::Leaf(full_width(run.iter().copied()))).collect();
        while level.len() >= WIDTH {
            let parents = level.len().div_ceil(fill);
            let mut nodes = level.into_iter();
            level = (0..parents).map(|_| Node::Branch(Branch::of(nodes.by_ref().take(fill)))).collect();
        }
        let root = Node::Branch(Branch::of(level));
        Self { node_bytes: root.total_bytes(), root }
    }

    pub fn heap_bytes(&self) -> usize {
        match &self.root {
            Node::Leaf(items) => allocated(items.capacity() * size_of::<Item>()),
            Node::Branch(_) => self.node_bytes,
        }
    }

    /// The leaf where `before` stops being true, and the rank at which it starts.
    fn leaf_for(&self, before: &impl Fn(Item) -> bool) -> (&[Item], usize) {
        let mut node = &self.root;
        let mut start = 0;
        loop {
            match node {
                Node::Leaf(items) => return (items, start),
                Node::Branch(branch) => {
                    let at = branch.child_for(before);
                    start += branch.counts[..at].iter().sum::<u32>() as usize;
                    node = &branch.children[at];
                }
            }
        }
    }

    /// How many items `before` is true of.
    pub fn count_before(&self, before: impl Fn(Item) -> bool) -> usize {
        let (items, start) = self.leaf_for(&before);
        start + partition_leaf(items, &before)
    }

    /// The rank of the item at `place`, which is the last that `through` is true of.
    pub fn rank(&self, place: Place, through: impl Fn(Item) -> bool) -> Option<usize> {
        let (items, start) = self.leaf_for(&through);
        Some(start + position(items, place)?)
    }

    /// Inserts after every item and separator that `through` is true of.
    pub fn insert(&mut self, item: Item, through: impl Fn(Item) -> bool) {
        let Some(sibling) = self.root.insert(item, &through, &mut self.node_bytes) else { return };
        let mut first = std::mem::replace(&mut self.root, Node::Leaf(Vec::new()));
        if let Node::Leaf(items) = &first {
            first = Node::Leaf(full_width(items.iter().copied()));
            self.node_bytes += first.own_bytes();
        }
        self.root = Node::Branch(Branch::of([first, sibling]));
        self.node_bytes += self.root.own_bytes();
    }

    /// Removes the item at `place`, which must be present, and the last that `through` is true of.
    pub fn remove(&mut self, place: Place, through: impl Fn(Item) -> bool) {
        self.root.remove(place, &through, &mut self.node_bytes);
        self.lower_root();
    }

    pub fn remove_ranks(&mut self, ranks: Range<usize>) {
        self.root.remove_ranks(ranks, &mut self.node_bytes);
        self.lower_root();
    }

    fn lower_root(&mut self) {
        while let Node::Branch(branch) = &mut self.root
            && branch.children.len() <= 1
        {
            let only = Arc::make_mut(branch).children.pop().unwrap_or(Node::Leaf(Vec::new()));
            self.node_bytes = if matches!(only, Node::Leaf(_)) { 0 } else { self.node_bytes - self.root.own_bytes() };
            self.root = only;
        }
    }

    /// Visits the leaves' parts that cover `ranks`, in `order`. Each part is itself ascending.
    pub fn runs(&self, ranks: Range<usize>, order: Order, mut visit: impl FnMut(&[Item])) {
        if !ranks.is_empty() {
            self.root.runs(ranks, order, &mut visit);
        }
    }
}

impl Clone for Tree {
    fn clone(&self) -> Self {
        match &self.root {
            Node::Leaf(items) => Self::from_sorted(items),
            Node::Branch(root) => Self { root: Node::Branch(root.clone()), node_bytes: self.node_bytes },
        }
    }
}
