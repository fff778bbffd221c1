//! A field's name, and finding it in a query or a form.

use super::super::problem::Problem;
use super::super::text::{first_pair, fold_case, folds_to, form_decoded, trimmed};

/// Of a form's fields, how many are compared with the one that is wanted. Frameworks stop at 1,000 to 10,000.
pub(super) const MOST_FIELDS: usize = 10_000;

/// A field's value in one request, however often it is given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Value(pub Option<Vec<u8>>);

impl Value {
    pub(super) fn add(&mut self, value: &[u8]) -> Result<(), Problem> {
        let value = trimmed(value);
        if self.0.get_or_insert_with(|| value.to_vec()) == value { Ok(()) } else { Err(Problem::Repeated) }
    }
}

/// A field's place, case-folded: `user[email]` in a form is `/user/email` in JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub(super) steps: Vec<Vec<u8>>,
}

impl Field {
    pub fn of_form(name: &str) -> Self {
        Self { steps: form_steps(name.as_bytes()).map(|step| fold_case(step).into_owned()).collect() }
    }

    pub fn of_pointer(pointer: &str) -> Self {
        let steps = pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"));
        Self { steps: steps.map(|step| fold_case(step.as_bytes()).into_owned()).collect() }
    }

    /// Whether a form's decoded `name` is this field, or a part of it.
    pub(super) fn is_named(&self, name: &[u8]) -> bool {
        let mut found = form_steps(name);
        self.steps
            .iter()
            .all(|step| found.next().is_some_and(|found| folds_to(found, step) || is_read_by_php_as(found, step)))
    }

    /// Gives `found` each of the field's values, decoded.
    pub fn find_in_form(
        &self,
        form: &[u8],
        mut found: impl FnMut(&[u8]) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let may_start = self.first_bytes();
        let after_separators =
            form.windows(2).enumerate().filter(|(_, bytes)| (bytes[0] == b'&') & may_start[usize::from(bytes[1])]);
        let starts = std::iter::once(0).chain(after_separators.map(|(at, _)| at + 1));
        for (compared, start) in starts.enumerate() {
            if compared == MOST_FIELDS {
                return Err(Problem::TooManyFields);
            }
            let (name, value) = first_pair(&form[start..]);
            if self.is_named(&form_decoded(name)) {
                found(&form_decoded(value))?;
            }
        }
        Ok(())
    }

    /// For each byte, whether a spelling of the name can start with it. Most fields are passed over on that alone.
    fn first_bytes(&self) -> [bool; 256] {
        let Some(first) = self.steps.first().and_then(|step| step.first()) else { return [true; 256] };
        std::array::from_fn(|byte| match byte as u8 {
            b'%' | b'+' | b'[' | b']' | b'.' => true,
            // The Kelvin sign folds to `k`.
            0x80.. => first.is_ascii_alphabetic() || !first.is_ascii(),
            byte => byte.is_ascii_whitespace() || byte.eq_ignore_ascii_case(first),
        })
    }
}

/// PHP ends a name at a zero byte.
fn form_steps(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    let name = &name[..memchr::memchr(0, name).unwrap_or(name.len())];
    name.split(|byte| matches!(byte, b'[' | b']')).map(<[u8]>::trim_ascii).filter(|step| !step.is_empty())
}

/// PHP turns dots and spaces in a name into `_`.
fn is_read_by_php_as(name: &[u8], step: &[u8]) -> bool {
    let read = |byte: &u8| if matches!(byte, b'.' | b' ') { b'_' } else { byte.to_ascii_lowercase() };
    name.len() == step.len() && name.iter().map(read).eq(step.iter().copied())
}
