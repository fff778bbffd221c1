//! The places in a JSON document whose values are wanted, as a tree of names.

use memchr::memmem::Finder;

/// A count of tokens. APIs that mean the same by a count share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Count {
    /// All input, cached or not.
    Prompt,
    /// As `Prompt` for OpenAI. Anthropic leaves out `CacheRead` and `CacheCreation`.
    Input,
    ToolInput,
    CacheRead,
    CacheCreation,
    /// The part of the input that was read from a cache.
    CachedPart,
    /// The part of the input that was written to a cache.
    WrittenPart,
    Output,
    Thoughts,
    Total,
}

/// What a value means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Count(Count),
    /// The number that a policy's pointer names.
    Number,
    /// The counts are those from before any output.
    Opening,
    /// The event has more than usage in it.
    Content,
    /// Every event has the counts so far, and the last one need not say that it is the last.
    Cumulative,
    /// What the model has written.
    Text,
    FinishReason,
    Status,
    Error,
    /// The kind of event.
    Type,
}

#[derive(Debug, Default)]
struct Node {
    children: Vec<(Box<[u8]>, usize)>,
    field: Option<Field>,
}

#[derive(Debug)]
pub struct Paths {
    nodes: Vec<Node>,
    /// Text with none of these reports nothing. If there are none, any text may.
    pub(super) needles: Vec<Finder<'static>>,
}

impl Paths {
    pub(super) const ROOT: usize = 0;

    /// Each name that holds a number or an error must end in one of `endings`.
    pub(super) fn new<'a>(endings: impl IntoIterator<Item = &'a str>) -> Self {
        let needles = endings.into_iter().map(|ending| Finder::new(&format!("{ending}\"")).into_owned());
        Self { nodes: vec![Node::default()], needles: needles.collect() }
    }

    /// For the number at a JSON pointer (RFC 6901).
    pub fn of_pointer(pointer: &str) -> Self {
        let last_name = steps(pointer).filter(|step| step.parse::<u64>().is_err()).last();
        let mut paths = Self::new(last_name.as_deref());
        paths.insert(pointer, Field::Number);
        paths
    }

    pub(super) fn insert(&mut self, pointer: &str, field: Field) {
        let mut node = Self::ROOT;
        for step in steps(pointer) {
            node = self.child(node, step.as_bytes()).unwrap_or_else(|| {
                let child = self.nodes.len();
                self.nodes.push(Node::default());
                self.nodes[node].children.push((step.as_bytes().into(), child));
                child
            });
        }
        self.nodes[node].field = Some(field);
    }

    pub(super) fn child(&self, node: usize, name: &[u8]) -> Option<usize> {
        self.nodes[node].children.iter().find(|(known, _)| **known == *name).map(|(_, child)| *child)
    }

    pub(super) fn has_children(&self, node: usize) -> bool {
        !self.nodes[node].children.is_empty()
    }

    /// Whether the paths expect the document to be a list.
    pub(super) fn start_with_index(&self) -> bool {
        self.nodes[Self::ROOT].children.iter().all(|(name, _)| name.iter().all(u8::is_ascii_digit))
    }

    pub(super) fn field(&self, node: usize) -> Option<Field> {
        self.nodes[node].field
    }
}

fn steps(pointer: &str) -> impl Iterator<Item = String> {
    pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"))
}
